// From a Case to its tensors. All of this is part of the case format: a saved case must keep its bits.
#pragma once

#include "fuzz/case/case.hpp"

namespace attncheck {

AttentionProblem build_attention(const Case& c);
RopeProblem build_rope(const Case& c);

// How many query rows of each head are judged.
Index judged_row_count(const Case& c);

}  // namespace attncheck
