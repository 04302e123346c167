// The second check, for a user's own tensors: on long sums the worst case is too wide to see a wrong result.
#pragma once

#include "reference/attention.hpp"

namespace attncheck {

// Narrows the bounds of expect_attention to what a correct kernel exceeds only by a tiny chance. The bound of
// a row also depends on the kernel's `results`, and holds for those alone. No rows may be sampled.
void narrow_to_probable(const AttentionProblem& problem, const Model& model,
                        const PerOutput<Tensor<float>>& results, PerOutput<Expected>& expected,
                        int threads = 1);

}  // namespace attncheck
