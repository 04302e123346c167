// From a Case to its tensors. All of this is part of the case format: a saved case must keep its bits.
#pragma once

#include "fuzz/case/case.hpp"

namespace attncheck {

AttentionProblem build_attention(const Case& c);
RopeProblem build_rope(const Case& c);

// How many query rows of each head are judged.
Index judged_row_count(const Case& c);

// The large number that a key which no query sees holds, as it is stored under that scale.
float large_code(const Case& c, float scale);

}  // namespace attncheck
