#include "reports/bench_table.hpp"

#include <fmt/format.h>

#include "reports/text.hpp"

namespace attncheck {
namespace {

size_t name_width(const BenchResult& result) {
  size_t width = 0;
  for (const std::string& name : result.names) width = std::max(width, printable(name).size());
  return width;
}

}  // namespace

std::string problem_text(Case c) {
  c.judged_rows.reset();
  c.backward = false;
  return describe(canonical(c));
}

std::string why_untimed(const BenchEntry& entry) {
  return fmt::format("{}, so not timed: {}", entry.verdict.failed() ? "WRONG" : "not judged",
                     entry.verdict.detail);
}

std::vector<std::string> untimed_notes(const BenchResult& result) {
  std::vector<std::string> notes;
  for (size_t n = 0; n < result.names.size(); ++n) {
    std::map<std::string, Index> reasons;
    for (const BenchRow& row : result.rows) {
      const Verdict& verdict = row.entries[n].verdict;
      if (verdict.outcome != Outcome::kPass)
        ++reasons[verdict.failed() ? "it failed the check" : verdict.detail];
    }
    for (const auto& [reason, count] : reasons)
      notes.push_back(
          fmt::format("{} has no time on {}: {}", result.names[n], counted(count, "case"), reason));
  }
  return notes;
}

std::string bench_heading(const BenchResult& result) {
  std::string text;
  for (size_t n = 0; n < result.names.size(); ++n)
    text += printable(fmt::format("{} runs on {}.", result.names[n], result.devices[n])) + "\n";
  return text + "Each time is a median, with the interquartile range as a share of it.\n";
}

std::string bench_lines(const BenchResult& result, const BenchRow& row) {
  const Case& c = row.problem.subject;
  std::string text = fmt::format("\n{}\n", problem_text(c));
  for (size_t n = 0; n < row.entries.size(); ++n) {
    const std::vector<Timing>& passes = row.entries[n].passes;
    text += fmt::format("  {:<{}}", printable(result.names[n]), name_width(result));
    if (passes.empty()) text += "  " + printable(why_untimed(row.entries[n]));
    for (size_t pass = 0; pass < passes.size(); ++pass) {
      const Timing& timing = passes[pass];
      text += fmt::format("  {} {:9.4f} ms {:4.1f}% {:8.4g} {}", kTimedPassNames[pass], 1e3 * timing.median,
                          100 * timing.spread / timing.median, rate_of(c, pass, timing), rate_unit(c));
    }
    text += "\n";
  }
  return text;
}

std::string bench_means(const BenchResult& result) {
  const std::vector<PatternMean> means = pattern_means(result);
  std::string text = means.empty() ? "" : "\nGeometric means\n";
  for (const PatternMean& mean : means) {
    text += fmt::format("  {:<12} {:<8}  {:<{}} {:>10} {:8.4g} {}", printable(mean.pattern),
                        kTimedPassNames[mean.pass], printable(result.names[mean.contestant]),
                        name_width(result), counted(mean.timed, "case"), mean.rate, mean.unit);
    if (mean.compared > 0) {
      text += fmt::format(", {:.3f} times the speed of {} ({:.3f} to {:.3f})", mean.speedup,
                          printable(result.names[0]), mean.worst, mean.best);
    }
    text += "\n";
  }
  for (const std::string& note : untimed_notes(result)) text += printable(note) + "\n";
  return text;
}

}  // namespace attncheck
