// Attention over two disjoint sets of keys, merged into that over all of them.
#pragma once

#include "reference/attention.hpp"

namespace attncheck {

struct MergeProblem {
  DType dtype = DType::kBf16;
  Tensor<float> out_a, out_b;  // [1, H, T, D]
  Tensor<float> lse_a, lse_b;  // [1, H, T, 1]; an infinity of either sign marks a side without keys
  bool lse_in_base_2 = false;
  Rounding rounding = Rounding::kSingle;  // or kAny: weights and products may be rounded to the type too
  bool may_return_plus_inf = false;       // as the LSE of two empty sides
};

// One row's results are weights[0] * out_a + weights[1] * out_b, and `lse`.
struct Merged {
  std::array<double, 2> weights;
  double lse;
};

// Of natural logarithms.
Merged merge_sides(double lse_a, double lse_b);

// `out` and `lse` in float64, with their bounds.
PerOutput<Expected> expect_merge(const MergeProblem& problem);

}  // namespace attncheck
