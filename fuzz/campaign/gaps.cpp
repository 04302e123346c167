#include "fuzz/campaign/gaps.hpp"

#include <cmath>

#include "fuzz/generate/generator.hpp"

namespace attncheck {
namespace {

// The cases of one class may be inconclusive far more often than others, so a run's own rate is too low.
constexpr double kLeastUnjudgedShare = 0.5;
constexpr double kMostChanceOfAGap = 1e-3;

}  // namespace

std::map<std::string, Gap> GapCounter::summary(const Declaration& declaration,
                                               const RunResult& result) const {
  std::map<std::string, Gap> gaps;
  for (const std::string& name : result.coverage.missed()) gaps[name] = {};
  std::map<std::string, Index> commonest;
  for (const auto& [reason, counter] : by_reason_) {
    const Coverage unjudged = counter.summary(declaration, true);
    for (auto& [name, gap] : gaps) {
      const Index cases = cases_with(unjudged, name);
      gap.tried += cases;
      if (cases <= commonest[name]) continue;
      commonest[name] = cases;
      gap.reason = reason;
    }
  }
  const double unjudged_share = std::max(kLeastUnjudgedShare, 1 - result.tally.judged_share());
  for (auto& [name, gap] : gaps) {
    // The cases of one run are refused together.
    const double draws = static_cast<double>(gap.tried) / static_cast<double>(run_length(declaration));
    gap.beyond_chance = std::pow(unjudged_share, draws) < kMostChanceOfAGap;
  }
  return gaps;
}

}  // namespace attncheck
