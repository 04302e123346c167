// The one comparison: a kernel's tensor against exact values and their bounds.
#pragma once

#include "reference/attention.hpp"

namespace attncheck {

// False for NaN. An infinite bound allows anything, and an infinite exact value only itself.
inline bool within_bound(double got, double exact, double bound) {
  return bound == kInfinity || got == exact || std::abs(got - exact) <= bound;
}

struct Comparison {
  Index wrong = 0;
  double error_over_bound = 0;  // the largest, over finite errors
  // False if zeros would pass, although the exact tensor is not zero.
  bool conclusive = true;

  // The worst element; a non-finite one comes before all others.
  Shape at{};
  double got = 0, exact = 0, bound = 0;
};

// `rows` names the row of `got` for each row of `expected`; empty means that they correspond.
Comparison compare(const Tensor<float>& got, const Expected& expected, DType type,
                   std::span<const Index> rows = {});

}  // namespace attncheck
