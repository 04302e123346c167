// Passes a correct kernel, then finds each upstream fault by fuzzing.
#include <fmt/format.h>

#include "cli/commands.hpp"
#include "cli/kernel_names.hpp"
#include "fuzz/protocol/errors.hpp"
#include "reports/terminal.hpp"

namespace attncheck {
namespace {

constexpr std::array kUpstreamFaults{"fault:mesh-indivisible",  "fault:mesh-pad-leak",
                                     "fault:mask-pad-global",   "fault:head-dim-cap",
                                     "fault:cuda-head-dim-cap", "fault:rope-one-rounding"};

RunResult fuzz(const std::string& kernel, const char* cases) {
  RunArguments arguments;
  arguments.kernel = kernel;
  arguments.seed = "1";
  arguments.cases = cases;
  arguments.fail_fast = true;
  ProgressLine progress(std::nullopt);
  Observers observers;
  observers.progress = [&](const RunResult& so_far, std::optional<Index> planned) {
    progress.update(so_far, planned);
  };
  observers.interrupted = interrupted;
  return run_campaign(plan_from(Mode::kFuzz, arguments), observers);
}

RunResult fuzz_correct_kernel() {
  try {
    return fuzz("cuda", "500");
  } catch (const Unavailable&) {
    return fuzz("cpu", "500");
  }
}

std::string description_of(const std::string& fault) {
  const std::vector<BuiltIn> faults = built_ins(Shelf::kFaults);
  const auto found = std::ranges::find(faults, fault, &BuiltIn::name);
  return found == faults.end() ? "" : found->description;
}

}  // namespace

int demo_command() {
  const TextStyle style{.colour = takes_colour(stdout), .offers_known_entry = false};
  fmt::print("First a correct kernel.\n\n");
  const RunResult correct = fuzz_correct_kernel();
  if (!correct.findings.empty()) fmt::print("{}\n", finding_text(correct, 0, style));
  fmt::print("{}\n", summary_text(correct, style));
  if (exit_code(correct) != kExitPassed) return exit_code(correct);

  fmt::print("Now kernels with mistakes that real projects made. The fuzzer is told nothing about them.\n\n");
  int found = 0;
  int missed = 0;
  for (const char* fault : kUpstreamFaults) {
    try {
      const RunResult result = fuzz(fault, "2000");
      if (result.interrupted) return kExitAborted;
      fmt::print("{}: {}\n", fault, description_of(fault));
      fmt::print("{}\n", result.findings.empty() ? "MISSED\n" : finding_text(result, 0, style));
      ++(result.findings.empty() ? missed : found);
    } catch (const Unavailable& reason) {
      if (!std::string_view(fault).starts_with("fault:cuda-")) throw;
      fmt::print("{}: skipped ({})\n\n", fault, reason.what());
    }
  }
  fmt::print("The correct kernel passed, and {} of {} faults were found and shrunk.\n", found,
             found + missed);
  return missed == 0 ? kExitPassed : kExitAborted;
}

}  // namespace attncheck
