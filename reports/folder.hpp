// The folder that --report names.
#pragma once

#include <filesystem>
#include <set>

#include "fuzz/campaign/result.hpp"
#include "reports/own_files.hpp"
#include "reports/whole_file.hpp"

namespace attncheck {

// Makes each finding's `script` the full path of its script in `folder`, or empty if there is none.
void locate_scripts(RunResult& result, const std::filesystem::path& folder);

// A report there would replace a file that attncheck did not write, or one that the command reads.
struct FolderIsTaken : BadInput {
  using BadInput::BadInput;
};

// Throws FolderIsTaken.
void require_room_for_report(const std::filesystem::path& folder, const Paths& inputs);

// Whether a report in `folder` has a file of this path.
bool is_part_of_report(const std::filesystem::path& file, const std::filesystem::path& folder);

// For a command that ends without a report: unless the last one has findings, it gives way to a summary and a
// junit.xml that say why. Other files stay, and so does a report that is an input or is being written.
void withdraw_report(const std::filesystem::path& folder, const Paths& inputs, const std::string& reason);

// All that writes throws std::system_error.
class ReportFolder {
 public:
  // Creates and locks the folder, and clears it of an earlier report, whose findings move to
  // earlier-findings/. Throws FolderIsTaken, or BadInput if it cannot be written to or another run is using
  // it.
  ReportFolder(std::filesystem::path path, const Paths& inputs);
  ~ReportFolder();
  ReportFolder(const ReportFolder&) = delete;
  ReportFolder& operator=(const ReportFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  // A folder within it for what is not yet in its place. It is removed at the end.
  std::filesystem::path drafts() const { return std::filesystem::absolute(path_) / ".attncheck-drafts"; }

  // Writes a junit.xml and a summary.md that say "not finished", in case the run is killed before it has
  // more.
  void announce(const RunResult& result) const;

  // Replaces the report. `complete` is false while the run goes on.
  void write(const RunResult& result, bool complete);

  // After a write that failed halfway, of a result without findings.
  void remove_verdict() const;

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
