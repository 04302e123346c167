// gate, fuzz and replay.
#include <fmt/format.h>

#include <csignal>

#include "cli/commands.hpp"
#include "reports/folder.hpp"
#include "reports/terminal.hpp"
#include "reports/text.hpp"

namespace attncheck {
namespace {

std::atomic<bool> signalled = false;

}  // namespace

bool interrupted() {
  [[maybe_unused]] static const bool listening = [] {
    for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, [](int) { signalled = true; });
    return true;
  }();
  return signalled;
}

int run_command(Mode mode, const RunArguments& arguments) {
  const Plan plan = plan_from(mode, arguments);
  std::optional<ReportFolder> folder;
  if (arguments.report) folder.emplace(*arguments.report);
  const TextStyle style{takes_colour(stdout), arguments.report};
  if (mode == Mode::kFuzz) fmt::print("Fuzzing {} with --seed {}\n", printable(plan.kernel), plan.seed);

  ProgressLine progress(plan.time ? std::optional(plan.time->count()) : std::nullopt);
  size_t printed = 0;
  const auto print_new_findings = [&](const RunResult& result) {
    progress.clear();
    for (; printed < result.findings.size(); ++printed)
      fmt::print("{}\n", finding_text(result, printed, style));
  };
  const auto found = [&](const RunResult& so_far) {
    if (folder) folder->write(so_far, false);
    print_new_findings(so_far);
  };
  const RunResult result = run_campaign(
      plan, {[&](const RunResult& so_far, std::optional<Index> planned) { progress.update(so_far, planned); },
             found, interrupted});
  // The report comes first, in case nobody reads our output any more.
  int code = exit_code(result);
  try {
    if (folder) folder->write(result, true);
  } catch (const std::system_error& error) {
    fmt::print(stderr, "attncheck: {}\n", printable(error.what()));
    code = result.findings.empty() ? kExitAborted : kExitFinding;
  }
  print_new_findings(result);
  fmt::print("{}", summary_text(result, style));
  return code;
}

}  // namespace attncheck
