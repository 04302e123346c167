// The table that `attncheck score` prints. It is Markdown, so that it can go into a page as it is.
#pragma once

#include "fuzz/score/score.hpp"

namespace attncheck {

std::string score_heading(const ScorePlan& plan);
std::string score_row(const ScorePlan& plan, const FaultScore& score);
std::string score_totals(const ScorePlan& plan, const std::vector<FaultScore>& faults,
                         const VariantScore& variants);

}  // namespace attncheck
