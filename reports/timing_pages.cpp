#include "reports/timing_pages.hpp"

#include <fmt/ranges.h>

#include <set>

#include "reports/bench_table.hpp"
#include "reports/html/charts.hpp"
#include "reports/html/page.hpp"

namespace attncheck {
namespace {

// More cases than this are shown by their means alone.
constexpr size_t kMostChartedCases = 40;

std::pair<const char*, Tone> verdict_of(ExitCode code) {
  switch (code) {
    case kExitPassed: return {"PASS", Tone::kGood};
    case kExitFinding: return {"FAIL", Tone::kBad};
    case kExitTooLittle: return {"TOO LITTLE WAS TIMED", Tone::kWarning};
    default: return {"NOT FINISHED", Tone::kWarning};
  }
}

std::string subtitle_of(const TimingReport& report) {
  const std::set devices(report.times.devices.begin(), report.times.devices.end());
  const std::string& stopped = report.judged.stopped_early;
  return fmt::format("{} timed{}{} in {:.1f} s.{}", counted(std::ssize(report.times.rows), "case"),
                     devices.empty() ? "" : " on ", fmt::join(devices, " and "), report.judged.seconds,
                     stopped.empty() ? "" : " Stopped early, because " + stopped + ".");
}

// A heading that starts with '>' is of a column of numbers.
const std::vector<std::string>& mean_headings() {
  static const std::vector<std::string> headings{"Pattern", "Pass",     "Name",   ">Cases",
                                                 ">Rate",   ">Speedup", ">Worst", "Worst case"};
  return headings;
}

std::vector<std::string> mean_cells(const BenchResult& times, const PatternMean& mean) {
  const auto ratio = [&](double value) { return mean.compared > 0 ? fmt::format("{:.3f}", value) : ""; };
  return {mean.pattern,
          kTimedPassNames[mean.pass],
          times.names[mean.contestant],
          with_commas(mean.timed),
          fmt::format("{:.4g} {}", mean.rate, mean.unit),
          ratio(mean.speedup),
          ratio(mean.worst),
          mean.compared > 0 ? problem_text(mean.worst_case) : ""};
}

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

Html titled(const std::string& title, const Html& chart) {
  return chart.empty() ? chart : panel(title, chart);
}

Html in_columns(const Html& panels) { return panels.empty() ? panels : columns(panels); }

Html checks_table(const TimingReport& report) {
  std::vector<std::vector<Html>> rows;
  for (const TimingReport::Check& check : report.checks) {
    const Html name =
        check.link.empty() ? Html(check.name) : html("<a href=\"{}\">{}</a>", check.link, check.name);
    rows.push_back({name, check.text});
  }
  return table({"Name", "Result"}, rows);
}

std::string markdown_row(const std::vector<std::string>& cells) {
  std::string row = "|";
  for (const std::string& cell : cells) row += " " + markdown_text(cell) + " |";
  return row + "\n";
}

}  // namespace

std::string timing_page(const TimingReport& report) {
  const BenchResult& times = report.times;
  const std::vector<PatternMean> means = pattern_means(times);
  Html body;
  for (const TimingReport::Check& check : report.checks) {
    if (check.outcome != kExitPassed)
      body += notice(verdict_of(check.outcome).second, check.name + ": " + check.text);
  }
  if (times.names.size() > 1) {
    body += section("Speed over " + times.names[0],
                    "Geometric means. A whisker runs from the worst case to the best.",
                    in_columns(titled("Forward", speedup_chart(times, means, 0)) +
                               titled("Backward", speedup_chart(times, means, 1))));
  }
  Html notes;
  for (const std::string& note : report.notes) notes += html("<p>{}</p>", note);
  body += section("Notes", "", notes);
  body += section("Checks", "Only what has passed is timed.", checks_table(report));
  if (times.rows.size() <= kMostChartedCases) {
    body += section("Each case", "Rates at the median time.",
                    in_columns(titled("Forward", rate_chart(times, Op::kAttention, 0)) +
                               titled("Backward", rate_chart(times, Op::kAttention, 1)) +
                               titled("RoPE", rate_chart(times, Op::kRope, 0))));
  }
  std::vector<std::vector<Html>> rows;
  for (const PatternMean& mean : means) {
    const std::vector<std::string> cells = mean_cells(times, mean);
    rows.emplace_back(cells.begin(), cells.end());
  }
  body += section("Geometric means", "report.json holds every time.", table(mean_headings(), rows));
  const auto [verdict, tone] = verdict_of(report.exit_code);
  return page_text({verdict, tone, report.command + " " + report.subject, subtitle_of(report), body});
}

std::string timing_summary(const TimingReport& report) {
  std::string text =
      fmt::format("## {}: attncheck {} {}\n\n{}\n\n", verdict_of(report.exit_code).first, report.command,
                  markdown_text(report.subject), markdown_text(subtitle_of(report)));
  for (const TimingReport::Check& check : report.checks)
    text +=
        fmt::format("- **{}**: {}\n", markdown_text(check.name), markdown_text(shortened(check.text, 2000)));
  for (const std::string& note : report.notes) text += fmt::format("- {}\n", markdown_text(note));
  const std::vector<PatternMean> means = pattern_means(report.times);
  if (means.empty()) return text;

  std::string headings = "|";
  std::string rule = "|";
  for (const std::string& heading : mean_headings()) {
    const bool numeric = heading.starts_with('>');
    headings += " " + heading.substr(numeric ? 1 : 0) + " |";
    rule += numeric ? "--:|" : "---|";
  }
  text += fmt::format("\nGeometric means, and speedups over {}:\n\n{}\n{}\n",
                      markdown_text(report.times.names[0]), headings, rule);
  for (const PatternMean& mean : means) text += markdown_row(mean_cells(report.times, mean));
  return text;
}

std::string timing_junit(const TimingReport& report) {
  std::vector<TimingReport::Check> checks = report.checks;
  const bool unfinished = report.exit_code == kExitTooLittle || report.exit_code == kExitAborted;
  if (unfinished) checks.push_back({verdict_of(report.exit_code).first, subtitle_of(report), kExitAborted});
  const std::string suite = xml_text("attncheck " + report.command + " " + report.subject);
  const auto count = [&](ExitCode code) {
    return std::ranges::count(checks, code, &TimingReport::Check::outcome);
  };
  std::string text = fmt::format(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n"
      "  <testsuite name=\"{}\" tests=\"{}\" failures=\"{}\" errors=\"{}\" skipped=\"{}\" time=\"{:.3f}\">\n",
      suite, checks.size(), count(kExitFinding), count(kExitAborted), count(kExitTooLittle),
      report.judged.seconds);
  for (const TimingReport::Check& check : checks) {
    const char* const element = check.outcome == kExitFinding     ? "failure"
                                : check.outcome == kExitTooLittle ? "skipped"
                                                                  : "error";
    const std::string inner = check.outcome == kExitPassed ? ""
                                                           : fmt::format("<{0} message=\"{1}\">{1}</{0}>",
                                                                         element, xml_text(check.text));
    text += fmt::format("    <testcase classname=\"{}\" name=\"{}\">{}</testcase>\n", suite,
                        xml_text(check.name), inner);
  }
  return text + "  </testsuite>\n</testsuites>\n";
}

}  // namespace attncheck
