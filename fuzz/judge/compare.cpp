#include "fuzz/judge/compare.hpp"

#include <cmath>
#include <mutex>
#include <numeric>
#include <tuple>

#include "fuzz/protocol/verdict.hpp"
#include "reference/bad_input.hpp"
#include "reference/parallel.hpp"

namespace attncheck {
namespace {

// A bound is at least float32's roundoff of the terms, so float64's own noise lies below this share of it.
constexpr double kFloat64Noise = 0x1p-53 / 0x1p-24;

constexpr double kLargest = std::numeric_limits<double>::max();

// Zeros need no telling from zeros, unless they have no bound. An infinite LSE is a convention.
bool counts(double exact, double bound, double underflow) {
  const double magnitude = std::abs(exact);
  const double noise = std::max(underflow, kFloat64Noise * bound);
  return magnitude != kInfinity && (magnitude > noise || !has_bound(bound));
}

// Of the elements that count and have a bound. Returns their number.
int64_t add_magnitudes(const double* exacts, const double* bounds, double underflow, std::span<double> sums) {
  int64_t count = 0;
  for (size_t c = 0; c < sums.size(); ++c) {
    const bool adds = counts(exacts[c], bounds[c], underflow) && has_bound(bounds[c]);
    sums[c] += adds ? std::abs(exacts[c]) : 0.0;
    count += adds ? 1 : 0;
  }
  return count;
}

// For each head, the mean of those magnitudes.
Tensor<double> typical_magnitudes(const Expected& expected, DType type) {
  const Shape& shape = expected.exact.shape();
  const double underflow = underflow_error(type);
  Tensor<double> typical({shape[0], shape[1], 1, 1});
  in_stretches(shape[0] * shape[1], shape[2] * shape[3], [&](Index first, Index end) {
    for (Index head = first; head < end; ++head) {
      // By column, so that the loop is vectorised.
      std::vector<double> sums(static_cast<size_t>(shape[3]));
      int64_t count = 0;
      for_rows(shape, head * shape[2], (head + 1) * shape[2], [&](Index b, Index h, Index r) {
        count += add_magnitudes(expected.exact.row(b, h, r), expected.bound.row(b, h, r), underflow, sums);
      });
      typical.values()[head] =
          std::reduce(sums.begin(), sums.end()) / static_cast<double>(std::max<int64_t>(count, 1));
    }
  });
  return typical;
}

// The comparison of a stretch of rows.
struct Part {
  Comparison found;
  double worst = 0;   // the severity of `found.at`
  double excess = 0;  // the largest error beyond the bound
  Index counted = 0, unjudged = 0;

  void count_row(const double* exacts, const double* bounds, Index columns, double underflow,
                 double typical) {
    int64_t in_row = 0, wide = 0;
    for (Index c = 0; c < columns; ++c) {
      const bool is_counted = counts(exacts[c], bounds[c], underflow);
      in_row += is_counted ? 1 : 0;
      wide += is_counted && !(bounds[c] < std::max(std::abs(exacts[c]), typical)) ? 1 : 0;
    }
    counted += in_row;
    unjudged += wide;
  }

  // Vectorised: only a row with a wrong element is looked at again.
  void add_row(const float* values, const double* exacts, const double* bounds, Index columns, Shape at) {
    // The bits of positive numbers are in their order, and compilers vectorise a maximum only of integers.
    auto ratio = std::bit_cast<int64_t>(found.error_over_bound);
    int64_t wrong = 0;
    for (Index c = 0; c < columns; ++c) {
      const double error = std::abs(values[c] - exacts[c]);
      const double share = (error < kInfinity ? error : 0.0) / (bounds[c] > 0 ? bounds[c] : kInfinity);
      ratio = std::max(ratio, std::bit_cast<int64_t>(share));
      wrong += error <= bounds[c] ? 0 : 1;
    }
    found.error_over_bound = std::min(std::bit_cast<double>(ratio), kLargest);
    for (Index c = 0; c < columns && wrong > 0; ++c) {
      const double value = values[c];
      if (within_bound(value, exacts[c], bounds[c])) continue;
      at[3] = c;
      const double error = std::abs(value - exacts[c]);
      if (std::isfinite(value)) excess = std::max(excess, error - bounds[c]);
      add_wrong({.wrong = 1, .at = at, .got = value, .exact = exacts[c], .bound = bounds[c]},
                std::isfinite(value) ? std::min(error / bounds[c], kLargest) : kInfinity);
    }
  }

  // Among equals the first element wins, in whatever order they come.
  void add_wrong(const Comparison& other, double severity) {
    found.wrong += other.wrong;
    if (!(severity > worst || (severity == worst && other.at < found.at))) return;
    worst = severity;
    std::tie(found.at, found.got, found.exact, found.bound) =
        std::tie(other.at, other.got, other.exact, other.bound);
  }

  void add(const Part& other) {
    found.error_over_bound = std::max(found.error_over_bound, other.found.error_over_bound);
    excess = std::max(excess, other.excess);
    counted += other.counted;
    unjudged += other.unjudged;
    add_wrong(other.found, other.worst);
  }
};

template <class T>
double largest_finite_magnitude(const Tensor<T>& tensor) {
  double largest = 0;
  for (const double value : tensor.values()) {
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  return largest;
}

double relative_error(const Part& whole, const Tensor<float>& got, const Expected& expected) {
  if (!std::isfinite(whole.found.got)) return kNonFiniteError;
  const double scale = std::max(largest_finite_magnitude(got), largest_finite_magnitude(expected.exact));
  return std::clamp(whole.excess / scale, std::numeric_limits<double>::min(), 2.0);
}

}  // namespace

Comparison compare(const Tensor<float>& got, const Expected& expected, DType type,
                   std::span<const Index> rows, double least_scale) {
  Shape judged = got.shape();
  if (!rows.empty()) judged[2] = std::ssize(rows);
  if (judged != expected.exact.shape())
    throw BadInput("a result does not have the shape that its inputs call for");

  const Tensor<double> typical = typical_magnitudes(expected, type);
  Part whole;
  std::mutex mutex;
  in_stretches(judged[0] * judged[1] * judged[2], judged[3], [&](Index first, Index end) {
    Part part;
    for_rows(judged, first, end, [&](Index b, Index h, Index r) {
      const Index i = rows.empty() ? r : rows[r];
      part.add_row(got.row(b, h, i), expected.exact.row(b, h, r), expected.bound.row(b, h, r), judged[3],
                   {b, h, i, 0});
      part.count_row(expected.exact.row(b, h, r), expected.bound.row(b, h, r), judged[3],
                     underflow_error(type), std::max(typical(b, h, 0, 0), least_scale));
    });
    const std::lock_guard lock(mutex);
    whole.add(part);
  });
  whole.found.unjudged_share =
      static_cast<double>(whole.unjudged) / static_cast<double>(element_count(judged));
  whole.found.conclusive = 2 * whole.unjudged < whole.counted || whole.counted == 0;
  if (whole.found.wrong > 0) whole.found.relative_error = relative_error(whole, got, expected);
  return whole.found;
}

}  // namespace attncheck
