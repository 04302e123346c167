#include "reports/html/score_page.hpp"

#include "reports/html/charts.hpp"
#include "reports/html/page.hpp"
#include "reports/html/run_page.hpp"

namespace attncheck {
namespace {

Bar share_bar(Index count, Index of) {
  return {100 * static_cast<double>(count) / static_cast<double>(std::max<Index>(1, of)),
          fmt::format("{} of {}", with_commas(count), with_commas(of))};
}

Html rules(const ScoreResult& score) {
  if (score.plan.peer_cases == 0) return {};
  const Index faults = std::ssize(score.faults);
  BarChart caught{.series = {"on attncheck's shapes", "on a fixed grid"}};
  BarChart alarms;
  caught.groups.push_back({"attncheck", {share_bar(score.caught(), faults)}});
  alarms.groups.push_back({"attncheck", {share_bar(score.variants.false_alarms, score.variants.cases)}});
  for (size_t rule = 0; rule < kPeerRuleNames.size(); ++rule) {
    caught.groups.push_back({kPeerRuleNames[rule],
                             {share_bar(score.caught_by(rule, &FaultScore::peers_on_our_shapes), faults),
                              share_bar(score.caught_by(rule, &FaultScore::peers_on_grid), faults)}});
    alarms.groups.push_back({kPeerRuleNames[rule],
                             {share_bar(score.variants.peer_false_alarms[rule], score.variants.peer_cases)}});
  }
  return section("Beside other pass rules",
                 "The other rules get normal inputs, as they do in their own suites.",
                 columns(panel("Faults caught", bar_chart(caught)) +
                         panel("False alarms on correct kernels",
                               score.variants.cases > 0 ? bar_chart(alarms) : Html())));
}

Html cases_to_catch(const ScoreResult& score) {
  BarChart chart{.logarithmic = true};
  for (const FaultScore& fault : score.faults) {
    Bar bar{.text = "missed"};
    if (fault.finding) {
      const Index middle = median(fault.cases_to_catch);
      const auto [least, most] = std::ranges::minmax(fault.cases_to_catch);
      bar = {static_cast<double>(middle), with_commas(middle)};
      if (most > least) bar.whisker = {static_cast<double>(least), static_cast<double>(most)};
      if (std::ssize(fault.cases_to_catch) < score.plan.seeds)
        bar.text += fmt::format(" (on {} of {} seeds)", fault.cases_to_catch.size(), score.plan.seeds);
    }
    chart.groups.push_back({fault.name, {bar}});
  }
  std::ranges::stable_sort(chart.groups, std::greater{}, [](const BarGroup& group) {
    return group.bars.front().value.value_or(std::numeric_limits<double>::infinity());
  });
  return section("Cases until each fault is caught",
                 "The median over the seeds, with their range, on a logarithmic scale.",
                 panel("", bar_chart(chart)));
}

Html findings(const ScoreResult& score) {
  Html list;
  for (const FaultScore& fault : score.faults) {
    if (!fault.finding) continue;
    RunResult run;
    run.kernel = "fault:" + fault.name;
    list += html("<details><summary>{}</summary>{}</details>\n", fault.name,
                 finding_details(run, *fault.finding, true));
  }
  return section("Findings", "", panel("", list));
}

}  // namespace

std::string score_page(const ScoreResult& score) {
  const Index missed = std::ssize(score.faults) - score.caught();
  const Index alarms = score.variants.false_alarms;
  Page page = page_for(exit_code(score), "score",
                       fmt::format("Each planted fault is fuzzed for up to {} on {}, from seed {}.",
                                   counted(score.plan.cases, "case"), counted(score.plan.seeds, "seed"),
                                   score.plan.first_seed));
  if (score.interrupted) page.body += notice(Tone::kWarning, "Stopped early, because it was interrupted.");
  for (const auto& [reason, count] : score.skipped)
    page.body += notice(Tone::kWarning, fmt::format("{} skipped: {}", counted(count, "kernel"), reason));
  page.body += key_figures({{with_commas(score.caught()), "faults caught", Tone::kGood},
                            {with_commas(missed), "missed", missed > 0 ? Tone::kBad : Tone::kPlain},
                            {with_commas(alarms), "false alarms in " + counted(score.variants.cases, "case"),
                             alarms > 0 ? Tone::kBad : Tone::kPlain}}) +
               rules(score) + cases_to_catch(score) + findings(score);
  return page_text(page);
}

}  // namespace attncheck
