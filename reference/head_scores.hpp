#pragma once

#include "reference/scores.hpp"

namespace attncheck {

// Those of one query head of one batch row, as [1, 1, Sq, Sk], for a problem that is too large to have them
// all.
Scores scores_of_head(const AttentionProblem& problem, Index b, Index h);

}  // namespace attncheck
