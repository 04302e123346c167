#include "fuzz/judge/elementwise.hpp"

#include "fuzz/judge/compare.hpp"
#include "reference/bad_input.hpp"
#include "reference/parallel.hpp"

namespace attncheck {
namespace {

Expected bit_for_bit(const RopeQkProblem& p, const Tensor<float>& x, const Tensor<float>& got) {
  const RopeProblem part = rotated_part(p, x);
  Tensor<float> got_part(part.x.shape());
  parallel_rows(x.shape(), [&](Index b, Index h, Index t) {
    std::copy_n(got.row(b, h, t), p.rotary_dim, got_part.row(b, h, t));
  });
  const Tensor<double> rotated = expect(part, got_part).exact;
  Expected expected{Tensor<double>(x.shape()), Tensor<double>(x.shape())};
  parallel_rows(x.shape(), [&](Index b, Index h, Index t) {
    std::copy_n(x.row(b, h, t), x.columns(), expected.exact.row(b, h, t));
    std::copy_n(rotated.row(b, h, t), p.rotary_dim, expected.exact.row(b, h, t));
  });
  return expected;
}

std::optional<Comparison> zero_of_other_sign(const Tensor<float>& got, const Expected& expected) {
  std::optional<Comparison> found;
  for_each_row(got.shape(), [&](Index b, Index h, Index t) {
    const float* const values = got.row(b, h, t);
    const double *const exacts = expected.exact.row(b, h, t), *const bounds = expected.bound.row(b, h, t);
    for (Index c = 0; c < got.columns() && !found; ++c) {
      if (bounds[c] != 0 || std::signbit(values[c]) == std::signbit(exacts[c])) continue;
      found = {.wrong = 1,
               .relative_error = std::numeric_limits<double>::min(),
               .at = {b, h, t, c},
               .got = values[c],
               .exact = exacts[c]};
    }
  });
  return found;
}

}  // namespace

PerOutput<Expected> expect(const RopeQkProblem& problem, const Results& results) {
  validate(problem);
  const bool needs_bounds = !problem.is_bit_for_bit() || !problem.dq_out.empty() || !problem.dk_out.empty();
  PerOutput<Expected> expected =
      needs_bounds ? expect_rope_qk(problem, turns_of(problem)) : PerOutput<Expected>();
  for (const auto& [output, input] : kRotated) {
    const Tensor<float>& got = *each_output(results)[output];
    if (got.empty()) continue;
    if (got.shape() != (problem.*input).shape())
      throw BadInput(std::string(kOutputNames[output]) +
                     " must have the shape of the tensor that was rotated");
    if (problem.is_bit_for_bit() && !is_gradient(output))
      *each_output(expected)[output] = bit_for_bit(problem, problem.*input, got);
  }
  return expected;
}

PerOutput<Expected> expect(const MergeProblem& problem, const Results& results) {
  PerOutput<Expected> expected = expect_merge(problem);
  const std::span lse = expected.lse.exact.values();
  for (size_t n = 0; n < lse.size() && problem.may_return_plus_inf; ++n) {
    if (lse[n] == -kInfinity && results.lse.values()[n] == kInfinity) lse[n] = kInfinity;
  }
  return expected;
}

Verdict judge_elementwise(DType type, const PerOutput<Expected>& expected, const Results& results) {
  Verdict verdict;
  for (const size_t output : kElementwiseOutputs) {
    const Tensor<float>& got = *each_output(results)[output];
    if (got.empty()) continue;
    const Expected& wanted = *each_output(expected)[output];
    Comparison found =
        output == kLseIndex ? compare(got, wanted, DType::kFp32, {}, kLseScale) : compare(got, wanted, type);
    if (found.wrong == 0 && (output == kQOutIndex || output == kKOutIndex))
      found = zero_of_other_sign(got, wanted).value_or(found);
    record(verdict, output, found);
  }
  return verdict;
}

}  // namespace attncheck
