#include "reports/folder.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <csignal>

#include "fuzz/cases/json_text.hpp"
#include "reference/bad_input.hpp"
#include "reports/html/run_page.hpp"
#include "reports/json_report.hpp"
#include "reports/junit.hpp"
#include "reports/markdown.hpp"
#include "reports/phrases.hpp"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

constexpr size_t kRoomForAReport = size_t{1} << 18;

// Beside a finding's case file, under the same name.
constexpr std::array kScriptExtensions{".py", ".safetensors"};

fs::path with_extension(fs::path path, const char* extension) { return path.replace_extension(extension); }

// A link could bring any file of this machine into a report that is then published.
bool is_plain_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(fs::symlink_status(path, ignored));
}

RunResult unfinished(RunResult result) {
  result.interrupted = true;
  result.stopped_early = kStillRunning;
  return result;
}

}  // namespace

void locate_scripts(RunResult& result, const fs::path& folder) {
  for (size_t index = 0; index < result.findings.size(); ++index) {
    std::string& script = result.findings[index].script;
    const fs::path path = with_extension(
        folder / (script.empty() ? finding_path(result.findings[index], index) : script), ".py");
    script = is_plain_file(path) ? path.string() : "";
  }
}

ReportFolder::ReportFolder(fs::path path) : path_(std::move(path)) {
  // A limit on file sizes is then an error like a full disk, and not the end of the process.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    fs::create_directories(path_);
    lock_ = open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      close(lock_);
      throw BadInput(fmt::format("--report {}: another run is writing to this folder", path_.string()));
    }
    // Better to learn of a full disk now than after the run.
    write_file(".probe", std::string(kRoomForAReport, ' '));
    fs::remove(path_ / ".probe");
    clear_earlier_report();
  } catch (const std::system_error& error) {
    close(lock_);
    throw BadInput(
        fmt::format("--report {}: cannot be written to: {}", path_.string(), error.code().message()));
  }
}

ReportFolder::~ReportFolder() {
  std::error_code ignored;
  fs::remove_all(drafts(), ignored);
  close(lock_);
}

// Its findings must not pass for this run's, yet a fuzzing run's findings may be hard to come by again.
void ReportFolder::clear_earlier_report() const {
  const fs::path findings = path_ / "findings";
  if (fs::exists(findings) && !fs::is_empty(findings)) {
    const fs::path attic = path_ / "earlier-findings";
    fs::create_directories(attic);
    int run = 1;
    while (fs::exists(attic / std::to_string(run))) ++run;
    fs::rename(findings, attic / std::to_string(run));
  }
  for (const char* name : {"report.json", "index.html", "summary.md", "junit.xml"}) fs::remove(path_ / name);
  fs::remove_all(drafts());
  fs::create_directories(findings);
}

void ReportFolder::write_file(const std::string& name, std::string_view text) const {
  write_whole_file(path_ / name, [&](std::ostream& file) { file << text; });
}

void ReportFolder::announce(const RunResult& result) const {
  const RunResult so_far = unfinished(result);
  write_file("summary.md", markdown_summary(so_far));
  write_file("junit.xml", junit_text(so_far));
}

void ReportFolder::write_findings(const RunResult& result) {
  fs::create_directories(path_ / "findings");
  std::set<fs::path> current;
  for (size_t index = 0; index < result.findings.size(); ++index) {
    const fs::path file = path_ / finding_path(result.findings[index], index);
    write_json_file(file, to_json(result.findings[index].file));
    current.insert(file);
  }
  // A finding changes its name when it is regrouped.
  for (const fs::path& file : case_files_) {
    if (current.contains(file)) continue;
    fs::remove(file);
    for (const char* extension : kScriptExtensions) fs::remove(with_extension(file, extension));
  }
  case_files_ = current;
}

// What is hardest to come by goes first, and what makes a job look green goes last.
void ReportFolder::write(const RunResult& result, bool complete) {
  const RunResult shown = complete ? result : unfinished(result);
  write_findings(shown);
  write_json_file(path_ / "report.json", report_json(shown));
  write_file("index.html", run_page(shown));
  write_file("summary.md", markdown_summary(shown));
  write_file("junit.xml", junit_text(shown));
}

void ReportFolder::copy_scripts_in(RunResult& result) const {
  for (size_t index = 0; index < result.findings.size(); ++index) {
    Finding& finding = result.findings[index];
    if (finding.script.empty()) continue;
    const fs::path name = finding_path(finding, index);
    for (const char* extension : kScriptExtensions) {
      const fs::path source = with_extension(finding.script, extension);
      if (is_plain_file(source)) copy_whole_file(source, path_ / with_extension(name, extension));
    }
    finding.script = with_extension(name, ".py");
  }
}

}  // namespace attncheck
