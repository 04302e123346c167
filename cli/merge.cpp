#include "reports/merge.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "cli/commands.hpp"
#include "cli/run.hpp"
#include "reference/bad_input.hpp"
#include "reports/json_reader.hpp"
#include "reports/phrases.hpp"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

fs::path folder_of(const fs::path& given) {
  std::error_code error;
  if (given.filename() == "report.json") return given.has_parent_path() ? given.parent_path() : ".";
  if (fs::is_directory(given, error)) return given;
  throw BadInput(
      fmt::format("{}: {}", given.string(),
                  fs::exists(given, error) ? "this is not a report folder" : "there is no such folder"));
}

// A run announces itself with junit.xml, and writes report.json once it has a finding or ends.
bool left_no_result(const fs::path& folder) {
  std::error_code ignored;
  return !fs::exists(folder / "report.json", ignored) && fs::exists(folder / "junit.xml", ignored);
}

RunResult merge_folders(const std::vector<std::string>& given) {
  std::vector<NamedResult> parts;
  std::vector<std::string> unfinished;
  for (const std::string& name : given) {
    const fs::path folder = folder_of(name);
    if (left_no_result(folder)) {
      unfinished.push_back(folder.string());
      continue;
    }
    parts.push_back({folder.string(), load_report(folder / "report.json")});
    locate_scripts(parts.back().result, folder);
  }
  const std::string killed =
      fmt::format("{} (no report.json in {})", kStillRunning, fmt::join(unfinished, ", "));
  if (parts.empty()) throw std::runtime_error("no run has a result: " + killed);

  RunResult result = merge_results(std::move(parts));
  if (!unfinished.empty()) {
    result.interrupted = true;
    result.stopped_early += (result.stopped_early.empty() ? "" : ", and because ") + killed;
  }
  return result;
}

}  // namespace

int merge_command(const std::vector<std::string>& folders, const std::string& output) {
  Paths inputs;
  for (const fs::path name : folders) {
    const fs::path report = name.filename() == "report.json" ? name : name / "report.json";
    if (is_part_of_report(report, output))
      throw FolderIsTaken(
          fmt::format("--report {}: it is one of the folders to merge; name another", output));
    inputs.push_back(report);
  }
  RunResult result = merge_folders(folders);
  ReportFolder folder(output, inputs);
  folder.announce(result);
  return conclude(std::move(result), &folder, 0);
}

}  // namespace attncheck
