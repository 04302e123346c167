#include "reports/folder.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <fstream>

#include "fuzz/cases/json_text.hpp"
#include "reference/bad_input.hpp"
#include "reports/json_report.hpp"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

}  // namespace

void write_whole_file(const fs::path& path, const std::function<void(std::ostream&)>& write) {
  std::error_code ignored;
  // A pipe or a device cannot be replaced, only written to.
  const bool special = fs::is_other(fs::status(path, ignored));
  const fs::path draft = special ? path : fs::path(fmt::format("{}.{}.part", path.string(), getpid()));
  try {
    std::ofstream file(draft, std::ios::binary);
    if (file) write(file);
    file.close();
    if (!file || (!special && std::rename(draft.c_str(), path.c_str()) != 0)) {
      throw std::system_error(errno, std::generic_category(), "cannot write " + path.string());
    }
  } catch (...) {
    if (!special) fs::remove(draft, ignored);
    throw;
  }
}

void write_json_file(const fs::path& path, const Json& json) {
  write_whole_file(path, [&](std::ostream& file) { file << json_text(json, 2) << '\n'; });
}

ReportFolder::ReportFolder(fs::path path) : path_(std::move(path)) {
  try {
    fs::create_directories(path_);
    // Better to learn of a full disk now than after the run.
    const fs::path probe = path_ / fmt::format(".probe-{}", getpid());
    write_whole_file(probe, [](std::ostream& file) { file << std::string(size_t{1} << 16, ' '); });
    fs::remove(probe);
  } catch (const std::system_error& error) {
    throw BadInput(
        fmt::format("--report {}: cannot be written to: {}", path_.string(), error.code().message()));
  }
  lock_ = open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    close(lock_);
    throw BadInput(fmt::format("--report {}: another run is writing to this folder", path_.string()));
  }
}

ReportFolder::~ReportFolder() { close(lock_); }

// They must not pass for this run's, yet a fuzzing run's findings may be hard to come by again.
void ReportFolder::set_earlier_findings_aside() const {
  const fs::path findings = path_ / "findings";
  if (!fs::exists(findings) || fs::is_empty(findings)) return;
  const fs::path attic = path_ / "earlier-findings";
  fs::create_directories(attic);
  int run = 1;
  while (fs::exists(attic / std::to_string(run))) ++run;
  fs::rename(findings, attic / std::to_string(run));
}

void ReportFolder::write(const RunResult& result, bool complete) {
  if (!written_) set_earlier_findings_aside();
  written_ = true;
  fs::create_directories(path_ / "findings");
  for (size_t index = 0; index < result.findings.size(); ++index) {
    write_json_file(path_ / finding_path(result.findings[index], index),
                    to_json(result.findings[index].file));
  }
  write_json_file(path_ / "report.json", report_json(result, complete));
}

}  // namespace attncheck
