#include "fuzz/judge/compare.hpp"

#include <cmath>
#include <tuple>

#include "reference/bad_input.hpp"

namespace attncheck {
namespace {

// A bound is at least float32's roundoff of the terms, so float64's own noise lies below this share of it.
constexpr double kFloat64Noise = 0x1p-53 / 0x1p-24;

bool is_zero(double exact, double bound, DType type) {
  return std::abs(exact) <= underflow_error(type) ||
         (bound < kInfinity && std::abs(exact) <= kFloat64Noise * bound);
}

}  // namespace

Comparison compare(const Tensor<float>& got, const Expected& expected, DType type,
                   std::span<const Index> rows) {
  Shape judged = got.shape();
  if (!rows.empty()) judged[2] = std::ssize(rows);
  if (judged != expected.exact.shape())
    throw BadInput("a result does not have the shape that its inputs call for");

  Comparison result;
  bool tells_zeros = false;
  bool all_zero = true;
  double worst = 0;
  for_each_row(judged, [&](Index b, Index h, Index r) {
    const Index i = rows.empty() ? r : rows[r];
    const float* values = got.row(b, h, i);
    const double* exacts = expected.exact.row(b, h, r);
    const double* bounds = expected.bound.row(b, h, r);
    for (Index c = 0; c < judged[3]; ++c) {
      const double value = values[c];
      const double exact = exacts[c];
      const double bound = bounds[c];
      if (!tells_zeros) {
        tells_zeros = std::abs(exact) > bound;
        all_zero = all_zero && (std::isinf(exact) || is_zero(exact, bound, type));
      }
      const double error = std::abs(value - exact);
      if (error > result.error_over_bound * bound && error < kInfinity && bound > 0) {
        result.error_over_bound = std::min(error / bound, std::numeric_limits<double>::max());
      }
      if (within_bound(value, exact, bound)) continue;

      ++result.wrong;
      const double severity =
          std::isfinite(value) ? std::min(error / bound, std::numeric_limits<double>::max()) : kInfinity;
      if (severity > worst) {
        worst = severity;
        result.at = {b, h, i, c};
        std::tie(result.got, result.exact, result.bound) = std::tuple(value, exact, bound);
      }
    }
  });
  result.conclusive = tells_zeros || all_zero;
  return result;
}

}  // namespace attncheck
