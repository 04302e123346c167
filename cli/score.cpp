#include <fmt/format.h>

#include "cli/commands.hpp"
#include "cli/kernel_names.hpp"
#include "fuzz/case/json_text.hpp"
#include "fuzz/protocol/errors.hpp"
#include "reports/folder.hpp"
#include "reports/html/score_page.hpp"
#include "reports/phrases.hpp"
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
  plan.widest_cases = run.cases.value_or(plan.widest_cases);
  read("--widest-cases", arguments.widest_cases, 0, plan.widest_cases);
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

void run_score(const std::vector<BuiltIn>& faults, ScoreResult& score) {
  const Scorer scorer(score.plan);
  for (const BuiltIn& fault : faults) {
    try {
      score.faults.push_back(scorer.score_fault(fault.address.name, fault.address));
      fmt::print("{}", score_row(score.plan, score.faults.back()));
    } catch (const Unavailable& reason) {
      ++score.skipped[reason.what()];
    }
  }
  for (const BuiltIn& variant : built_ins(Shelf::kVariants)) {
    try {
      if (score.plan.variant_cases > 0) scorer.score_variant(variant.address, score.variants);
    } catch (const Unavailable& reason) {
      ++score.skipped[reason.what()];
    }
  }
}

void write_report(const ReportFolder& folder, const ScoreResult& score) {
  std::string table = score_heading(score.plan);
  for (const FaultScore& fault : score.faults) table += score_row(score.plan, fault);
  write_json_file(folder.path() / "report.json", score_json(score));
  folder.write_file("index.html", score_page(score));
  folder.write_file("summary.md", fmt::format("## attncheck score: {}\n\n{}{}",
                                              verdict_word(exit_code(score)), table, score_totals(score)));
}

}  // namespace

int score_command(const ScoreArguments& arguments) {
  ScoreResult score{score_plan_from(arguments)};
  const std::vector<BuiltIn> faults = chosen_faults(arguments.faults);
  std::optional<ReportFolder> folder;
  if (arguments.run.report) folder.emplace(*arguments.run.report, Paths());
  fmt::print("{}", score_heading(score.plan));
  try {
    run_score(faults, score);
    fmt::print("{}", score_totals(score));
    if (arguments.findings) std::ranges::for_each(score.faults, print_finding);
  } catch (const Cancelled&) {
    score.interrupted = true;
  }
  if (folder) write_report(*folder, score);
  return exit_code(score);
}

}  // namespace attncheck
