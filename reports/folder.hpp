// The folder that --report names.
#pragma once

#include <filesystem>
#include <functional>
#include <ostream>

#include "fuzz/campaign/result.hpp"

namespace attncheck {

// The file appears whole or not at all. Throws std::system_error.
void write_whole_file(const std::filesystem::path& path, const std::function<void(std::ostream&)>& write);

void write_json_file(const std::filesystem::path& path, const Json& json);

class ReportFolder {
 public:
  // Creates and locks the folder. Throws BadInput if it cannot be written to, or another run is using it.
  explicit ReportFolder(std::filesystem::path path);
  ~ReportFolder();
  ReportFolder(const ReportFolder&) = delete;
  ReportFolder& operator=(const ReportFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }

  // Replaces the report. The findings of an earlier run move to earlier-findings/.
  void write(const RunResult& result, bool complete);

 private:
  void set_earlier_findings_aside() const;

  std::filesystem::path path_;
  int lock_ = -1;
  bool written_ = false;
};

}  // namespace attncheck
