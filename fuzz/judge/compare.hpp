// The one comparison: a kernel's tensor against exact values and their bounds.
#pragma once

#include <cmath>
#include <mutex>

#include "reference/by_head.hpp"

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

// The same comparison, a head at a time. Heads may come in any order, and from several threads.
class HeadComparer {
 public:
  HeadComparer(const Tensor<float>& got, DType type, std::span<const Index> rows = {},
               double least_scale = 0);

  void add_head(Index b, Index h, ExpectedHead expected);
  // Once all have come.
  Comparison result() const;

 private:
  // Of some of the elements.
  struct Part {
    Comparison found;
    double worst = 0;   // the severity of `found.at`
    double excess = 0;  // the largest error beyond the bound
    // Of the exact values that count, and of those among them that have a bound.
    Index counted = 0, unjudged = 0, bounded = 0;
    double magnitudes = 0;  // the sum of those
    double largest = 0;     // of the finite exact values
    double widest = 0;      // of the counted bounds that are not below their exact value

    void add_wrong(const Comparison& other, double severity);
    void add(const Part& other);
  };

  void add_rows(Part& part, Shape first, Index end, ExpectedHead head) const;
  void add_errors(Part& part, Shape at, const float* values, ExpectedHead run, Index count) const;

  const Tensor<float>& got_;
  std::span<const Index> rows_;
  Index row_count_;
  double underflow_, least_scale_;
  std::mutex mutex_;
  Part whole_;
};

}  // namespace attncheck
