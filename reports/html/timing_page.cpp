#include "reports/html/timing_page.hpp"

#include "reports/bench_table.hpp"
#include "reports/html/charts.hpp"
#include "reports/html/run_page.hpp"
#include "reports/timing_summary.hpp"

namespace attncheck {
namespace {

// More cases than this are shown by their means alone.
constexpr size_t kMostChartedCases = 40;

Html speedup_chart(const BenchResult& times, const std::vector<PatternMean>& means, size_t pass) {
  BarChart chart{.series = times.names, .reference = 1};
  for (const PatternMean& mean : means) {
    if (mean.pass != pass) continue;
    if (mean.contestant == 0)
      chart.groups.push_back({mean.pattern, std::vector(times.names.size(), Bar{{}, "no time"})});
    if (chart.groups.empty() || chart.groups.back().label != mean.pattern) continue;
    Bar& bar = chart.groups.back().bars[mean.contestant];
    if (mean.contestant == 0) bar = {1, fmt::format("{:.4g} {}", mean.rate, mean.unit)};
    if (mean.compared > 0)
      bar = {mean.speedup, fmt::format("{:.3f}x", mean.speedup), {{mean.worst, mean.best}}};
  }
  return bar_chart(chart);
}

Html rate_chart(const BenchResult& times, Op op, size_t pass) {
  BarChart chart{.series = times.names};
  for (const BenchRow& row : times.rows) {
    const Case& c = row.problem.subject;
    if (c.op != op || (pass == 1 && !c.backward)) continue;
    BarGroup& group = chart.groups.emplace_back(BarGroup{problem_text(c), {}});
    for (const BenchEntry& entry : row.entries) {
      Bar& bar = group.bars.emplace_back(Bar{{}, entry.verdict.failed() ? "wrong" : "no time"});
      if (pass >= entry.passes.size()) continue;
      const double rate = rate_of(c, pass, entry.passes[pass]);
      bar = {rate, fmt::format("{:.4g} {}", rate, rate_unit(c))};
    }
  }
  return bar_chart(chart);
}

Html checks_table(const TimingReport& report) {
  std::vector<std::vector<Html>> rows;
  for (const TimingReport::Check& check : report.checks) {
    const Html name =
        check.link.empty() ? Html(check.name) : html("<a href=\"{}\">{}</a>", check.link, check.name);
    rows.push_back({name, check.text});
  }
  return table({"Name", "Result"}, rows);
}

}  // namespace

std::string timing_page(const TimingReport& report) {
  const BenchResult& times = report.times;
  const std::vector<PatternMean> means = pattern_means(times);
  Page page = page_for(report.exit_code, report.command + " " + report.subject, timing_sentence(report));
  page.verdict = timing_verdict(report.exit_code);
  for (const TimingReport::Check& check : report.checks) {
    if (check.outcome == kExitPassed) continue;
    page.body +=
        notice(check.outcome == kExitFinding ? Tone::kBad : Tone::kWarning, check.name + ": " + check.text);
  }
  for (const std::string& note : report.notes) page.body += notice(Tone::kPlain, note);
  if (times.names.size() > 1) {
    page.body += section("Speed relative to " + times.names[0],
                         "Geometric means; longer is faster. A whisker runs from the worst case to the best.",
                         columns(panel("Forward", speedup_chart(times, means, 0)) +
                                 panel("Backward", speedup_chart(times, means, 1))));
  }
  page.body += section("Checks", "Only what has passed is timed.", panel("", checks_table(report)));
  if (times.rows.size() <= kMostChartedCases) {
    page.body += section("Each case", "Rates at the median time.",
                         panel("Forward", rate_chart(times, Op::kAttention, 0)) +
                             panel("Backward", rate_chart(times, Op::kAttention, 1)) +
                             panel("RoPE", rate_chart(times, Op::kRope, 0)));
  }
  std::vector<std::vector<Html>> rows;
  for (const PatternMean& mean : means) {
    const std::vector<std::string> cells = mean_cells(times, mean);
    rows.emplace_back(cells.begin(), cells.end());
  }
  page.body +=
      section("Geometric means", "report.json holds every time.", panel("", table(mean_headings(), rows)));
  return page_text(page);
}

}  // namespace attncheck
