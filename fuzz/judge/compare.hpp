// The one comparison: a kernel's tensor against exact values and their bounds.
#pragma once

#include <cmath>

#include "reference/attention.hpp"

namespace attncheck {

// An infinite bound allows anything, or, around an infinite exact value, anything but NaN. No other bound
// allows NaN, or anything but an infinite exact value itself.
inline bool within_bound(double got, double exact, double bound) {
  if (bound == kInfinity) return !(std::isinf(exact) && std::isnan(got));
  return got == exact || std::abs(got - exact) <= bound;
}

struct Comparison {
  Index wrong = 0;
  double error_over_bound = 0;  // the largest, over finite errors
  // An element is not judged if its bound is at least its own magnitude, and the mean one of its head.
  double unjudged_share = 0;  // of all elements
  // False if at least half of the elements that are not zero were not judged.
  bool conclusive = true;
  double relative_error = 0;  // as in a Verdict

  // The worst element; a non-finite one comes before all others.
  Shape at{};
  double got = 0, exact = 0, bound = 0;
};

// `rows` names the row of `got` for each row of `expected`; empty means that they correspond. A bound
// below `least_scale` judges its element, however near zero that is.
Comparison compare(const Tensor<float>& got, const Expected& expected, DType type,
                   std::span<const Index> rows = {}, double least_scale = 0);

}  // namespace attncheck
