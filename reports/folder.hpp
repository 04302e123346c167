// The folder that --report names.
#pragma once

#include <filesystem>
#include <set>

#include "fuzz/campaign/result.hpp"
#include "reports/whole_file.hpp"

namespace attncheck {

// Makes each finding's `script` the full path of its script in `folder`, or empty if there is none.
void locate_scripts(RunResult& result, const std::filesystem::path& folder);

// All that writes throws std::system_error.
class ReportFolder {
 public:
  // Creates and locks the folder, and clears it of an earlier report, whose findings move to
  // earlier-findings/. Throws BadInput if it cannot be written to, or another run is using it.
  explicit ReportFolder(std::filesystem::path path);
  ~ReportFolder();
  ReportFolder(const ReportFolder&) = delete;
  ReportFolder& operator=(const ReportFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  // A folder within it for what is not yet in its place. It is removed at the end.
  std::filesystem::path drafts() const { return std::filesystem::absolute(path_) / ".drafts"; }

  // Writes a junit.xml and a summary.md that say "not finished", in case the run is killed before it has
  // more.
  void announce(const RunResult& result) const;

  // Replaces the report. `complete` is false while the run goes on.
  void write(const RunResult& result, bool complete);

  // The case files alone.
  void write_findings(const RunResult& result);

  void write_file(const std::string& name, std::string_view text) const;

  // Copies each script and its tensors, under the finding's present number.
  void copy_scripts_in(RunResult& result) const;

 private:
  void clear_earlier_report() const;

  std::filesystem::path path_;
  int lock_ = -1;
  std::set<std::filesystem::path> case_files_;  // as last written
};

}  // namespace attncheck
