// From a Case to its tensors. All of this is part of the case format: a saved case must keep its bits.
#pragma once

#include "reference/problem.hpp"

namespace attncheck {

AttentionProblem build_attention(const Case& c);
RopeProblem build_rope(const Case& c);

// Whether some query sees no key.
bool has_empty_rows(const Case& c);

// How many query rows of each head are judged.
Index judged_row_count(const Case& c);

}  // namespace attncheck
