#include <fmt/format.h>

#include "cli/commands.hpp"
#include "cli/kernel_names.hpp"
#include "fuzz/run/errors.hpp"
#include "reports/score_table.hpp"
#include "reports/terminal.hpp"

namespace attncheck {
namespace {

ScorePlan score_plan_from(const ScoreArguments& arguments) {
  RunArguments correct = arguments.run;
  correct.kernel = "cpu";
  const Plan run = plan_from(Mode::kReplay, correct);
  ScorePlan plan{.worker = run.worker, .jobs = run.jobs, .interrupted = interrupted};
  if (arguments.run.seed) plan.first_seed = run.seed;
  plan.cases = run.cases.value_or(plan.cases);
  const auto read = [](const char* option, const std::optional<std::string>& text, uint64_t least,
                       Index& count) {
    if (text) count = static_cast<Index>(whole_number(option, *text, least, 10'000'000));
  };
  read("--seeds", arguments.seeds, 1, plan.seeds);
  read("--peer-cases", arguments.peer_cases, 0, plan.peer_cases);
  read("--variant-cases", arguments.variant_cases, 0, plan.variant_cases);
  return plan;
}

std::vector<BuiltIn> chosen_faults(const std::vector<std::string>& names) {
  std::vector<BuiltIn> faults = built_ins(Shelf::kFaults);
  if (names.empty()) return faults;
  faults.clear();
  for (const std::string& name : names) {
    const std::string full = name.starts_with("fault:") ? name : "fault:" + name;
    faults.push_back({full, resolve_kernel(full), "", false});
  }
  return faults;
}

void print_finding(const FaultScore& score) {
  RunResult result;
  result.kernel = "fault:" + score.name;
  if (score.finding) result.findings = {*score.finding};
  if (score.finding) fmt::print("\n{}: {}", score.name, finding_text(result, 0, {}));
}

}  // namespace

int score_command(const ScoreArguments& arguments) try {
  const ScorePlan plan = score_plan_from(arguments);
  const std::vector<BuiltIn> faults = chosen_faults(arguments.faults);
  fmt::print("{}", score_heading(plan));
  const Scorer scorer(plan);

  std::vector<FaultScore> scores;
  std::map<std::string, int> skipped;  // by reason
  for (const BuiltIn& fault : faults) {
    try {
      fmt::print("{}",
                 score_row(plan, scores.emplace_back(scorer.score_fault(fault.address.name, fault.address))));
    } catch (const Unavailable& reason) {
      ++skipped[reason.what()];
    }
  }
  VariantScore variants;
  for (const BuiltIn& variant : built_ins(Shelf::kVariants)) {
    try {
      if (plan.variant_cases > 0) scorer.score_variant(variant.address, variants);
    } catch (const Unavailable& reason) {
      ++skipped[reason.what()];
    }
  }
  fmt::print("{}", score_totals(plan, scores, variants));
  for (const auto& [reason, count] : skipped) fmt::print("\n{} kernels were skipped: {}\n", count, reason);
  if (arguments.findings) std::ranges::for_each(scores, print_finding);

  if (scores.empty()) return kExitTooLittle;
  const bool all_caught =
      std::ranges::all_of(scores, [](const FaultScore& score) { return score.finding.has_value(); });
  return all_caught && variants.false_alarms == 0 ? kExitPassed : kExitFinding;
} catch (const Cancelled&) {
  return kExitAborted;
}

}  // namespace attncheck
