#pragma once

#include "reference/attention.hpp"

namespace attncheck {

// The `exact` tensors of expect_attention, for a third of the work.
PerOutput<Tensor<double>> exact_attention(const AttentionProblem& problem,
                                          EmptyRows empty_rows = EmptyRows::kZero, int threads = 1);

}  // namespace attncheck
