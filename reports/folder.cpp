#include "reports/folder.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <csignal>

#include "fuzz/case/fields.hpp"
#include "fuzz/case/json_text.hpp"
#include "reports/html/run_page.hpp"
#include "reports/json_report.hpp"
#include "reports/junit.hpp"
#include "reports/markdown.hpp"
#include "reports/phrases.hpp"
#include "reports/text.hpp"

namespace attncheck {
namespace {

// A small serving case shows its lengths and its table.
CaseFile for_people(CaseFile file) {
  constexpr Index kFewSequences = 8, kFewPages = 64;
  const Case& c = file.subject;
  const bool is_small =
      c.batch <= kFewSequences && (!c.is_paged() || c.batch * c.kv_len <= kFewPages * c.page_size);
  // A priming call would draw other lengths from the recipe, and the same from a list.
  if (!c.is_dense() && is_small && !c.primed) file.subject = spelled_out(c);
  return file;
}

namespace fs = std::filesystem;

constexpr size_t kRoomForAReport = size_t{1} << 18;

constexpr std::array<std::pair<const char*, OwnFile>, 4> kReportFiles{{{"report.json", OwnFile::kReport},
                                                                       {"index.html", OwnFile::kPage},
                                                                       {"summary.md", OwnFile::kSummary},
                                                                       {"junit.xml", OwnFile::kJunit}}};

// Beside a finding's case file, under the same name.
constexpr std::array kScriptExtensions{".py", ".safetensors"};

fs::path with_extension(fs::path path, const char* extension) { return path.replace_extension(extension); }

// A link could bring any file of this machine into a report that is then published.
bool is_plain_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(fs::symlink_status(path, ignored));
}

Paths report_files_in(const fs::path& folder) {
  Paths files;
  for (const auto& [name, kind] : kReportFiles) files.push_back(folder / name);
  return files;
}

// Whether finding_path makes such a name, for the case or for its script.
bool is_named_as_finding(const fs::path& file) {
  const std::string stem = file.stem();
  const size_t digits = std::min(stem.find_first_not_of("0123456789"), stem.size());
  const auto names = [&](const char* kind) {
    return std::ranges::any_of(field_named("op").choices, [&](std::string_view op) {
      return stem.substr(digits) == fmt::format("-{}-{}", op, kind);
    });
  };
  return digits >= 2 && std::ranges::any_of(kFailureNames, names) &&
         (file.extension() == ".json" ||
          std::ranges::count(kScriptExtensions, file.extension().string()) > 0);
}

Paths findings_in(const fs::path& folder) {
  Paths files;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder / "findings", absent)) {
    if (is_named_as_finding(entry.path())) files.push_back(entry.path());
  }
  return files;
}

// The descriptor that holds the lock, or none if another run has it.
std::optional<int> lock_folder(const fs::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (flock(descriptor, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return descriptor;
  close(descriptor);
  return std::nullopt;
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

void require_room_for_report(const fs::path& folder, const Paths& inputs) {
  const auto taken = [&](const fs::path& file, const char* cause) {
    return FolderIsTaken(
        fmt::format("--report {}: a report there would replace {}, which {}; name another folder",
                    folder.string(), file.string(), cause));
  };
  Paths replaced = findings_in(folder);
  std::ranges::copy(report_files_in(folder), std::back_inserter(replaced));
  if (const fs::path input = first_input_among(replaced, inputs); !input.empty())
    throw taken(input, "this command reads");
  for (const auto& [name, kind] : kReportFiles) {
    if (!is_replaceable(folder / name, kind)) throw taken(folder / name, "attncheck did not write");
  }
  for (const char* name : {"findings", "earlier-findings"}) {
    std::error_code absent;
    const fs::file_status status = fs::symlink_status(folder / name, absent);
    if (fs::exists(status) && !fs::is_directory(status))
      throw taken(folder / name, "attncheck did not write");
  }
}

bool is_part_of_report(const fs::path& file, const fs::path& folder) {
  std::error_code ignored;
  const fs::path place = fs::weakly_canonical(fs::absolute(file, ignored), ignored);
  const fs::path report = fs::weakly_canonical(fs::absolute(folder, ignored), ignored);
  return std::ranges::count(report_files_in(report), place) > 0 ||
         (place.parent_path() == report / "findings" && is_named_as_finding(place));
}

void withdraw_report(const fs::path& folder, const Paths& inputs, const std::string& reason) {
  if (reports_a_finding(folder / "report.json") ||
      !first_input_among(report_files_in(folder), inputs).empty())
    return;
  const std::optional<int> lock = lock_folder(folder);
  if (!lock) return;
  const TestSuite suite{"attncheck", {{"the run", "error", "not-finished", reason}}};
  const std::map<OwnFile, std::string> texts{
      {OwnFile::kJunit, junit_text(suite)},
      {OwnFile::kSummary,
       fmt::format("## attncheck: {}\n\n{}\n", verdict_word(kExitAborted), markdown_text(reason))}};
  for (const auto& [name, kind] : kReportFiles) {
    std::error_code absent;
    if (!is_replaceable(folder / name, kind) || !fs::remove(folder / name, absent)) continue;
    const auto text = texts.find(kind);
    try {
      if (text != texts.end())
        write_whole_file(folder / name, [&](std::ostream& file) { file << text->second; });
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): no file is no pass either
    }
  }
  close(*lock);
}

ReportFolder::ReportFolder(fs::path path, const Paths& inputs) : path_(std::move(path)) {
  require_room_for_report(path_, inputs);
  // A limit on file sizes is then an error like a full disk, and not the end of the process.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    fs::create_directories(path_);
    const std::optional<int> lock = lock_folder(path_);
    if (!lock)
      throw BadInput(fmt::format("--report {}: another run is writing to this folder", path_.string()));
    lock_ = *lock;
    // Better to learn of a full disk now than after the run.
    write_file(".attncheck-probe", std::string(kRoomForAReport, ' '));
    fs::remove(path_ / ".attncheck-probe");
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
  for (const fs::path& file : report_files_in(path_)) fs::remove(file);
  if (const Paths findings = findings_in(path_); !findings.empty()) {
    const fs::path attic = path_ / "earlier-findings";
    int run = 1;
    while (fs::exists(fs::symlink_status(attic / std::to_string(run)))) ++run;
    fs::create_directories(attic / std::to_string(run));
    for (const fs::path& file : findings) fs::rename(file, attic / std::to_string(run) / file.filename());
  }
  fs::remove_all(drafts());
  fs::create_directories(path_ / "findings");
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
    write_json_file(file, to_json(for_people(result.findings[index].file)));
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

void ReportFolder::remove_verdict() const {
  std::error_code ignored;
  // junit.xml is written last, so it still says "not finished".
  for (const auto& [name, kind] : kReportFiles) {
    if (kind != OwnFile::kJunit) fs::remove(path_ / name, ignored);
  }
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
