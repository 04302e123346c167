// The table that `attncheck score` prints. It is Markdown, so that it can go into a page as it is.
#pragma once

#include "tools/score/score.hpp"

namespace attncheck {

struct ScoreResult {
  ScorePlan plan;
  std::vector<FaultScore> faults{};
  VariantScore variants{};
  std::map<std::string, Index> skipped{};  // kernels, by reason
  bool interrupted = false;

  Index caught() const;
  Index tried_at_widest() const;
  Index caught_at_widest() const;
  Index caught_by(size_t rule, uint32_t FaultScore::*suite) const;
};

ExitCode exit_code(const ScoreResult& score);

Index median(std::vector<Index> values);

std::string score_heading(const ScorePlan& plan);
std::string score_row(const ScorePlan& plan, const FaultScore& score);
std::string score_totals(const ScoreResult& score);

Json score_json(const ScoreResult& score);

}  // namespace attncheck
