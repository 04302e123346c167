#include "fuzz/findings/script.hpp"

#include <fmt/format.h>

#include "fuzz/process/command.hpp"
#include "fuzz/process/pool.hpp"

namespace attncheck {
namespace {

// The script is written before each call, so a hang need not be waited for there.
constexpr Seconds kTimeToEnterAHang{0.5};

// python/attncheck/_script/trial.py runs it, and keeps the time.
bool reproduces(Worker& worker, const std::filesystem::path& script, const Verdict& verdict) {
  const GpuTurns::Turn turn = worker.take_turn();
  if (turn) worker.stop();
  std::vector<std::string> command = python_command(worker.options().executable, "_script.trial");
  command.insert(command.end(), {script, name_of(verdict.failure), verdict.detail,
                                 fmt::to_string(worker.options().timeout.count())});
  Process trial(command);
  while (!trial.has_ended()) {
    if (worker.is_cancelled()) throw Cancelled();
    if (trial.poll_line()) return true;
  }
  return false;
}

}  // namespace

std::string script_that_reproduces(Worker& worker, const Finding& finding,
                                   const std::filesystem::path& folder) {
  static std::atomic<int> written = 0;
  const std::filesystem::path path = folder / fmt::format("{}.py", ++written);
  const bool hangs = finding.verdict.failure == Failure::kHang;
  check_file(worker, finding.file, {.script = path, .copy_source = worker.options().copy_source},
             hangs ? std::optional(kTimeToEnterAHang) : std::nullopt);
  return std::filesystem::exists(path) && reproduces(worker, path, finding.verdict) ? path.string() : "";
}

}  // namespace attncheck
