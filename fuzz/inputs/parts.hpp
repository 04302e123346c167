// The steps of building a problem.
#pragma once

#include "fuzz/case/draws.hpp"
#include "reference/problem.hpp"

namespace attncheck {

// Q, K, V and dO, not yet rounded. The problem's options must be set.
void draw_values(const Case& c, AttentionProblem& problem);

// The rows to judge, ascending; empty for all.
std::vector<Index> sample_rows(const Case& c);

}  // namespace attncheck
