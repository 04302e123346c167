// For problems whose dK and dV are too large to keep in float64.
#pragma once

#include <functional>

#include "reference/attention.hpp"

namespace attncheck {

// The rows of one head of an Expected.
struct ExpectedHead {
  const double *exact, *bound;
};

// It may be called from several threads at once. The values last only until it returns.
using TakeKeyGradients = std::function<void(Index b, Index kv_head, ExpectedHead dk, ExpectedHead dv)>;

// expect_attention, but dK and dV are handed to `take` a KV head at a time, and are left empty.
PerOutput<Expected> expect_attention_by_head(const AttentionProblem& problem, const Model& model, int threads,
                                             const TakeKeyGradients& take);

}  // namespace attncheck
