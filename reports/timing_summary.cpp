#include "reports/timing_summary.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>

#include "reports/bench_table.hpp"
#include "reports/junit.hpp"
#include "reports/phrases.hpp"
#include "reports/text.hpp"

namespace attncheck {
namespace {

std::string markdown_row(const std::vector<std::string>& cells) {
  std::string row = "|";
  for (const std::string& cell : cells) row += " " + markdown_text(cell) + " |";
  return row + "\n";
}

}  // namespace

const char* timing_verdict(ExitCode code) {
  return code == kExitTooLittle ? "TOO LITTLE WAS TIMED" : verdict_word(code);
}

std::string timing_sentence(const TimingReport& report) {
  const std::set devices(report.times.devices.begin(), report.times.devices.end());
  const std::string& stopped = report.judged.stopped_early;
  return fmt::format("{} timed{}{} in {:.1f} s.{}", counted(std::ssize(report.times.rows), "case"),
                     devices.empty() ? "" : " on ", fmt::join(devices, " and "), report.judged.seconds,
                     stopped.empty() ? "" : " Stopped early, because " + stopped + ".");
}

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

std::string timing_summary(const TimingReport& report) {
  std::string text =
      fmt::format("## {}: attncheck {} {}\n\n{}\n\n", timing_verdict(report.exit_code), report.command,
                  markdown_text(report.subject), markdown_text(timing_sentence(report)));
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
  TestSuite suite{.name = fmt::format("attncheck {} {}", report.command, report.subject),
                  .seconds = report.judged.seconds,
                  .output = report.notes};
  for (const TimingReport::Check& check : report.checks) {
    const char* const ending = check.outcome == kExitPassed    ? ""
                               : check.outcome == kExitFinding ? "failure"
                                                               : "skipped";
    suite.tests.push_back({check.name, ending, "", check.text, {check.text}});
  }
  if (report.exit_code == kExitTooLittle || report.exit_code == kExitAborted)
    suite.tests.push_back(
        {"the run", "error", "", timing_verdict(report.exit_code), {timing_sentence(report)}});
  return junit_text(suite);
}

}  // namespace attncheck
