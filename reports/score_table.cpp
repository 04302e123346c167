#include "reports/score_table.hpp"

#include <fmt/format.h>

#include "fuzz/case/json_text.hpp"
#include "reports/json_report.hpp"
#include "reports/text.hpp"

namespace attncheck {
namespace {

constexpr std::string_view kRow =
    "| {:<40} | {:>6} | {:>5} | {:>5} | {:>5} | {:>17} | {:<10} | {:<5} | {:>6} |\n";

// "AB..E": a letter for each rule that catches the fault.
std::string letters(const ScorePlan& plan, uint32_t rules) {
  std::string text;
  for (size_t rule = 0; rule < kPeerRuleNames.size() && plan.peer_cases > 0; ++rule)
    text += ((rules >> rule) & 1) != 0 ? static_cast<char>('A' + rule) : '.';
  return text;
}

}  // namespace

Index ScoreResult::caught() const {
  return std::ranges::count_if(faults, [](const FaultScore& fault) { return fault.finding.has_value(); });
}

Index ScoreResult::tried_at_widest() const {
  return std::ranges::count_if(faults,
                               [](const FaultScore& fault) { return fault.cases_at_widest.has_value(); });
}

Index ScoreResult::caught_at_widest() const {
  return std::ranges::count_if(faults, [](const FaultScore& fault) { return fault.cases_at_widest > 0; });
}

Index ScoreResult::caught_by(size_t rule, uint32_t FaultScore::*suite) const {
  return std::ranges::count_if(faults,
                               [&](const FaultScore& fault) { return ((fault.*suite >> rule) & 1) != 0; });
}

ExitCode exit_code(const ScoreResult& score) {
  if (score.interrupted) return kExitAborted;
  const bool only_widest = score.plan.cases == 0;
  const Index tried = only_widest ? score.tried_at_widest() : std::ssize(score.faults);
  const Index caught = only_widest ? score.caught_at_widest() : score.caught();
  if (caught < tried || score.variants.false_alarms > 0) return kExitFinding;
  return tried == 0 ? kExitTooLittle : kExitPassed;
}

Index median(std::vector<Index> values) {
  std::ranges::sort(values);
  return values.empty() ? 0 : values[values.size() / 2];
}

std::string score_heading(const ScorePlan& plan) {
  std::string text;
  if (plan.cases > 0) {
    text = fmt::format("Each fault is fuzzed for up to {} on {}, with no regression case.\n",
                       counted(plan.cases, "case"), counted(plan.seeds, "seed"));
  }
  if (plan.peer_cases > 0) {
    text += fmt::format(
        "The other suites' rules get {} of our shapes with normal inputs, and a fixed grid. A letter is a "
        "catch:\n",
        with_commas(plan.peer_cases));
    for (size_t rule = 0; rule < kPeerRuleNames.size(); ++rule)
      text += fmt::format("{}{} = {}", rule == 0 ? "" : ", ", static_cast<char>('A' + rule),
                          kPeerRuleNames[rule]);
    text += ".\n";
  }
  return text + "\n" +
         fmt::format(kRow, "Fault", "Caught", "Cases", "Most", "Secs", "Shrunk Sq, Sk, D", "Our shapes",
                     "Grid", "Widest") +
         "|---|--:|--:|--:|--:|--:|---|---|--:|\n";
}

std::string score_row(const ScorePlan& plan, const FaultScore& score) {
  const std::string shapes = letters(plan, score.peers_on_our_shapes);
  const std::string grid = letters(plan, score.peers_on_grid);
  const std::string widest = !score.cases_at_widest        ? ""
                             : *score.cases_at_widest == 0 ? "missed"
                                                           : std::to_string(*score.cases_at_widest);
  if (!score.finding)
    return fmt::format(kRow, score.name, plan.cases > 0 ? "MISSED" : "", "", "", "", "", shapes, grid,
                       widest);
  const Case& shrunk = score.finding->file.subject;
  return fmt::format(kRow, score.name, fmt::format("{}/{}", score.cases_to_catch.size(), plan.seeds),
                     median(score.cases_to_catch), std::ranges::max(score.cases_to_catch),
                     fmt::format("{:.1f}", score.seconds),
                     fmt::format("{}, {}, {}", shrunk.q_len, shrunk.kv_len, shrunk.head_dim), shapes, grid,
                     widest);
}

std::string score_totals(const ScoreResult& score) {
  const VariantScore& variants = score.variants;
  std::vector<Index> cases, lengths;
  for (const FaultScore& fault : score.faults) {
    if (!fault.finding) continue;
    cases.push_back(median(fault.cases_to_catch));
    lengths.push_back(std::max(fault.finding->file.subject.q_len, fault.finding->file.subject.kv_len));
  }
  std::string text = "\n";
  if (score.plan.cases > 0) {
    text +=
        fmt::format("attncheck caught {} of {}", cases.size(), counted(std::ssize(score.faults), "fault"));
    text += cases.empty() ? ".\n"
                          : fmt::format(", the median one after {}; the median shrunk length is {}.\n",
                                        counted(median(cases), "case"), median(lengths));
  }
  if (score.tried_at_widest() > 0) {
    text += fmt::format(
        "Under the widest declaration, up to {} caught {} of the {} that are not about rounding ({:.1f}%).\n",
        counted(score.plan.widest_cases, "case"), score.caught_at_widest(), score.tried_at_widest(),
        100.0 * static_cast<double>(score.caught_at_widest()) / static_cast<double>(score.tried_at_widest()));
  }
  text += fmt::format("It raised {} in {} of the correct variants.\n",
                      counted(variants.false_alarms, "false alarm"), counted(variants.cases, "case"));
  for (const auto& [reason, count] : score.skipped)
    text += fmt::format("{} skipped: {}\n", counted(count, "kernel"), printable(reason));
  if (score.plan.peer_cases == 0) return text;

  text += fmt::format(
      "\n| Rule | Caught on our shapes | Caught on the grid | False alarms in {} "
      "|\n|---|--:|--:|--:|\n",
      counted(variants.peer_cases, "case"));
  for (size_t rule = 0; rule < kPeerRuleNames.size(); ++rule) {
    text += fmt::format("| {} | {} | {} | {} |\n", kPeerRuleNames[rule],
                        score.caught_by(rule, &FaultScore::peers_on_our_shapes),
                        score.caught_by(rule, &FaultScore::peers_on_grid), variants.peer_false_alarms[rule]);
  }
  return text;
}

Json score_json(const ScoreResult& score) {
  const auto rules_in = [](uint32_t rules) {
    Json names = Json::array();
    for (size_t rule = 0; rule < kPeerRuleNames.size(); ++rule) {
      if (((rules >> rule) & 1) != 0) names.push_back(kPeerRuleNames[rule]);
    }
    return names;
  };
  Json faults = Json::array();
  for (const FaultScore& fault : score.faults) {
    faults.push_back({{"name", fault.name},
                      {"cases_to_catch", fault.cases_to_catch},
                      {"cases_at_widest", fault.cases_at_widest ? Json(*fault.cases_at_widest) : Json()},
                      {"case", fault.finding ? to_json(fault.finding->file) : Json()},
                      {"rules_on_our_shapes", rules_in(fault.peers_on_our_shapes)},
                      {"rules_on_grid", rules_in(fault.peers_on_grid)}});
  }
  return {{"version", kReportFormatVersion},
          {"attncheck", ATTNCHECK_VERSION},
          {"command", "score"},
          {"seed", score.plan.first_seed},
          {"seeds", score.plan.seeds},
          {"exit_code", exit_code(score)},
          {"partial", score.interrupted},
          {"faults", faults},
          {"widest", {{"faults", score.tried_at_widest()}, {"caught", score.caught_at_widest()}}},
          {"variant_cases", score.variants.cases},
          {"false_alarms", score.variants.false_alarms}};
}

}  // namespace attncheck
