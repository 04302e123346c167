#include "reference/merge.hpp"

#include <Eigen/Core>
#include <cmath>
#include <numbers>

#include "reference/parallel.hpp"
#include "reference/roundings.hpp"

namespace attncheck {
namespace {

// The rounding steps of a merge. docs/merging.md derives the bound from these.
// Relative to the logarithms: a change of base there and back, their difference, its log-sigmoid, the last
// sum.
constexpr double kLogarithmSteps = 6;
// Absolute: the exponentials, and the logarithm of their sum.
constexpr double kLogSumError = 2 * kExpError;
// Relative to each side, whatever its weight, since out may be formed as a - sigmoid(lse_b - lse_a) (a - b).
constexpr double kBlendSteps = 4;

using Channels = Eigen::Array<double, 1, Eigen::Dynamic>;

double magnitude_unless_empty(double lse) { return std::isinf(lse) ? 0 : std::abs(lse); }

void expect_row(const MergeProblem& p, Index h, Index t, PerOutput<Expected>& expected) {
  const double to_natural = p.lse_in_base_2 ? std::numbers::ln2 : 1;
  const std::array lses{p.lse_a(0, h, t, 0) * to_natural, p.lse_b(0, h, t, 0) * to_natural};
  const auto [weights, lse] = merge_sides(lses[0], lses[1]);
  expected.lse.exact(0, h, t, 0) = lse / to_natural;
  if (std::isinf(lse)) return;  // out is exactly 0
  const double largest = std::max(magnitude_unless_empty(lses[0]), magnitude_unless_empty(lses[1]));
  expected.lse.bound(0, h, t, 0) = (kLogarithmSteps * kStep * largest + kLogSumError) / to_natural;

  const Index channels = p.out_a.columns();
  auto out = Channels::Map(expected.out.exact.row(0, h, t), channels);
  auto bound = Channels::Map(expected.out.bound.row(0, h, t), channels);
  const auto rounding = [&](double magnitude) { return rounding_error(p.dtype, magnitude); };
  for (size_t side = 0; side < lses.size(); ++side) {
    const auto part =
        Eigen::Array<float, 1, Eigen::Dynamic>::Map((side == 0 ? p.out_a : p.out_b).row(0, h, t), channels)
            .cast<double>();
    bound += kBlendSteps * kStep * part.isFinite().select(part.abs(), 0.0) + kFlushLimit;
    if (std::isinf(lses[side])) continue;
    // exp(lse_side - lse) has the error of its exponent, and two of an exponential's own.
    const double exponent_error =
        kLogarithmSteps * kStep * (std::abs(lses[side]) + std::abs(lse)) + kLogSumError;
    double weight_error =
        std::min(1.0, weights[side] * std::expm1(std::min(exponent_error + 2 * kExpError, 64.0)));
    if (p.rounding == Rounding::kAny) {
      weight_error += rounding(weights[side] + weight_error);
      bound += (part.abs() * (weights[side] + weight_error)).unaryExpr(rounding);
    }
    out += weights[side] * part;
    bound += weight_error * part.abs();
  }
  bound += (out.abs() + bound).unaryExpr(rounding);
}

}  // namespace

Merged merge_sides(double lse_a, double lse_b) {
  if (std::isinf(lse_a) && std::isinf(lse_b)) return {{0, 0}, -kInfinity};
  if (std::isinf(lse_a)) return {{0, 1}, lse_b};
  if (std::isinf(lse_b)) return {{1, 0}, lse_a};
  const double largest = std::max(lse_a, lse_b);
  const double a = std::exp(lse_a - largest), b = std::exp(lse_b - largest);
  return {{a / (a + b), b / (a + b)}, largest + std::log(a + b)};
}

PerOutput<Expected> expect_merge(const MergeProblem& p) {
  PerOutput<Expected> expected;
  expected.out = {Tensor<double>(p.out_a.shape()), Tensor<double>(p.out_a.shape())};
  expected.lse = {Tensor<double>(p.lse_a.shape()), Tensor<double>(p.lse_a.shape())};
  parallel_rows(p.out_a.shape(), [&](Index /*b*/, Index h, Index t) { expect_row(p, h, t, expected); });
  return expected;
}

}  // namespace attncheck
