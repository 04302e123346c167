#include "fuzz/judge/compare.hpp"

#include <cmath>
#include <mutex>
#include <tuple>

#include "reference/bad_input.hpp"
#include "reference/parallel.hpp"

namespace attncheck {
namespace {

// A bound is at least float32's roundoff of the terms, so float64's own noise lies below this share of it.
constexpr double kFloat64Noise = 0x1p-53 / 0x1p-24;

bool is_zero(double exact, double bound, DType type) {
  return std::abs(exact) <= underflow_error(type) ||
         (bound < kInfinity && std::abs(exact) <= kFloat64Noise * bound);
}

constexpr double kLargest = std::numeric_limits<double>::max();

// The comparison of a stretch of rows.
struct Part {
  Comparison found;
  double worst = 0;  // the severity of `found.at`
  bool tells_zeros = false, all_zero = true;

  // Vectorised: only a row with a wrong element is looked at again.
  void add_row(const float* values, const double* exacts, const double* bounds, Index columns, DType type,
               Shape at) {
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
    for (Index c = 0; c < columns && !tells_zeros; ++c) {
      tells_zeros = std::abs(exacts[c]) > bounds[c];
      all_zero = all_zero && (std::isinf(exacts[c]) || is_zero(exacts[c], bounds[c], type));
    }
    for (Index c = 0; c < columns && wrong > 0; ++c) {
      const double value = values[c];
      if (within_bound(value, exacts[c], bounds[c])) continue;
      at[3] = c;
      add_wrong(
          {1, 0, true, at, value, exacts[c], bounds[c]},
          std::isfinite(value) ? std::min(std::abs(value - exacts[c]) / bounds[c], kLargest) : kInfinity);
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
    tells_zeros = tells_zeros || other.tells_zeros;
    all_zero = all_zero && other.all_zero;
    add_wrong(other.found, other.worst);
  }
};

}  // namespace

Comparison compare(const Tensor<float>& got, const Expected& expected, DType type,
                   std::span<const Index> rows) {
  Shape judged = got.shape();
  if (!rows.empty()) judged[2] = std::ssize(rows);
  if (judged != expected.exact.shape())
    throw BadInput("a result does not have the shape that its inputs call for");

  Part whole;
  std::mutex mutex;
  in_stretches(judged[0] * judged[1] * judged[2], judged[3], [&](Index first, Index end) {
    Part part;
    for_rows(judged, first, end, [&](Index b, Index h, Index r) {
      const Index i = rows.empty() ? r : rows[r];
      part.add_row(got.row(b, h, i), expected.exact.row(b, h, r), expected.bound.row(b, h, r), judged[3],
                   type, {b, h, i, 0});
    });
    const std::lock_guard lock(mutex);
    whole.add(part);
  });
  whole.found.conclusive = whole.tells_zeros || whole.all_zero;
  return whole.found;
}

}  // namespace attncheck
