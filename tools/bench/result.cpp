#include "tools/bench/result.hpp"

#include <cmath>

namespace attncheck {
namespace {

constexpr double kLeastSlowdown = 0.05;

PatternMean mean_over(const std::vector<const BenchRow*>& rows, size_t pass, size_t contestant) {
  PatternMean mean;
  mean.pass = pass;
  mean.contestant = contestant;
  double log_rates = 0;
  double log_speedups = 0;
  for (const BenchRow* row : rows) {
    const std::vector<Timing>& own = row->entries[contestant].passes;
    const std::vector<Timing>& first = row->entries[0].passes;
    if (pass >= own.size()) continue;
    ++mean.timed;
    mean.unit = rate_unit(row->problem.subject);
    log_rates += std::log(rate_of(row->problem.subject, pass, own[pass]));
    if (contestant == 0 || pass >= first.size()) continue;

    const double speedup = first[pass].median / own[pass].median;
    log_speedups += std::log(speedup);
    mean.best = std::max(mean.best, speedup);
    if (++mean.compared == 1 || speedup < mean.worst) {
      mean.worst = speedup;
      mean.worst_case = row->problem.subject;
    }
  }
  if (mean.timed > 0) mean.rate = std::exp(log_rates / static_cast<double>(mean.timed));
  if (mean.compared > 0) mean.speedup = std::exp(log_speedups / static_cast<double>(mean.compared));
  return mean;
}

struct Group {
  std::string pattern;
  std::vector<const BenchRow*> rows;
};

// Rates in different units never share a group.
std::vector<Group> groups_of(const BenchResult& result) {
  std::vector<Group> groups;
  Group all{kAllPatterns, {}};
  for (const BenchRow& row : result.rows) {
    const bool in_bytes = counts_bytes(row.problem.subject);
    auto group = std::ranges::find_if(groups, [&](const Group& other) {
      return other.pattern == row.problem.pattern &&
             counts_bytes(other.rows.front()->problem.subject) == in_bytes;
    });
    if (group == groups.end()) group = groups.insert(group, {row.problem.pattern, {}});
    group->rows.push_back(&row);
    if (!in_bytes) all.rows.push_back(&row);
  }
  if (std::ranges::none_of(groups, [&](const Group& group) { return group.rows == all.rows; }))
    groups.push_back(all);
  return groups;
}

}  // namespace

Timing Timing::of(std::vector<double> rounds) {
  std::ranges::sort(rounds);
  const size_t quarter = rounds.size() / 4;
  return {rounds[rounds.size() / 2], rounds[rounds.size() - 1 - quarter] - rounds[quarter]};
}

bool is_slowdown(const Timing& before, const Timing& now) {
  return now.median - before.median > std::max(before.spread + now.spread, kLeastSlowdown * before.median);
}

Finding finding_of(const BenchEntry& entry) {
  Statements diagnosis = entry.verdict.explanation;
  diagnosis.push_back(verbatim(entry.verdict.detail));
  return {{entry.subject}, entry.verdict, diagnosis, entry.subject, "a timed case"};
}

double rate_of(const Case& c, size_t pass, const Timing& timing) {
  return work_of(c) * (pass == 1 ? 2.5 : 1) / timing.median / (counts_bytes(c) ? 1e9 : 1e12);
}

const char* rate_unit(const Case& c) { return counts_bytes(c) ? "GB/s" : "TFLOP/s"; }

std::vector<PatternMean> pattern_means(const BenchResult& result) {
  std::vector<PatternMean> means;
  for (const Group& group : groups_of(result)) {
    for (size_t pass = 0; pass < kTimedPassNames.size(); ++pass) {
      for (size_t contestant = 0; contestant < result.names.size(); ++contestant) {
        PatternMean mean = mean_over(group.rows, pass, contestant);
        mean.pattern = group.pattern;
        if (mean.timed > 0) means.push_back(std::move(mean));
      }
    }
  }
  return means;
}

}  // namespace attncheck
