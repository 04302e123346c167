#include "tools/worker/peer_rules.hpp"

#include <cmath>

#include "reference/rope.hpp"

namespace attncheck {
namespace {

constexpr std::array kTolerances{1e-2, 2e-2, 2.5e-2};
constexpr uint32_t kEagerRule = 1U << 3, kNmseRule = 1U << 4;

// The rules are given their best reading: NaN never passes, and what attncheck leaves open is left open.
uint32_t rejections(const Tensor<float>& got, const Expected& expected, const Tensor<float>& eager,
                    double eager_factor, DType type) {
  uint32_t rejected = 0;
  double largest_error = 0;
  double largest_eager_error = 0;
  double largest_value = 0;
  double squared_error = 0;
  double squared_value = 0;
  for (size_t n = 0; n < got.values().size(); ++n) {
    const double exact = expected.exact.values()[n];
    if (!has_bound(expected.bound.values()[n]) || (std::isinf(exact) && got.values()[n] == exact)) continue;
    const double error = std::abs(got.values()[n] - exact);
    if (!std::isfinite(error)) return kAllPeerRules;
    for (size_t rule = 0; rule < kTolerances.size(); ++rule) {
      if (error > kTolerances[rule] * (1 + std::abs(exact))) rejected |= 1U << rule;
    }
    largest_error = std::max(largest_error, error);
    if (!eager.empty())
      largest_eager_error = std::max(largest_eager_error, std::abs(eager.values()[n] - exact));
    largest_value = std::max(largest_value, std::abs(exact));
    squared_error += error * error;
    squared_value += exact * exact;
  }
  // The suite with the eager rule tests 16-bit types only, and no gradient of a side tensor. It adds a
  // float32-sized floor.
  const double floor = 1e-6 * std::max(1.0, largest_value);
  if (type != DType::kFp32 && !eager.empty() && largest_error > eager_factor * largest_eager_error + floor)
    rejected |= kEagerRule;
  if (squared_error > 5e-4 * squared_value && largest_error > floor) rejected |= kNmseRule;
  return rejected;
}

}  // namespace

uint32_t peer_rejections(const AttentionProblem& problem, const PerOutput<Expected>& expected,
                         const Results& results) {
  const Results eager = eager_attention(problem);
  uint32_t rejected = 0;
  for (size_t output = 0; output < kOutputNames.size(); ++output) {
    rejected |= rejections(*each_output(results)[output], *each_output(expected)[output],
                           *each_output(eager)[output], is_gradient(output) ? 3 : 2, problem.dtype);
  }
  return rejected;
}

uint32_t peer_rejections(const RopeProblem& problem, const PerOutput<Expected>& /*bit for bit*/,
                         const Results& results) {
  RopeProblem eager = problem;
  eager.rounding = Rounding::kOrdered;
  return rejections(results.out, expect_rope(problem), rotate(eager, Fusion::kNone), 2, problem.dtype);
}

uint32_t peer_rejections(DType type, const PerOutput<Expected>& expected, const Results& results) {
  uint32_t rejected = 0;
  for (size_t output = 0; output < kOutputNames.size(); ++output) {
    const Expected& wanted = *each_output(expected)[output];
    Tensor<float> eager(wanted.exact.shape());
    std::ranges::transform(wanted.exact.values(), eager.values().begin(),
                           [&](double exact) { return round_to(type, static_cast<float>(exact)); });
    rejected |= rejections(*each_output(results)[output], wanted, eager, 2, type);
  }
  return rejected;
}

}  // namespace attncheck
