#include "fuzz/judge/judge.hpp"

#include "fuzz/inputs/inputs.hpp"
#include "fuzz/judge/compare.hpp"
#include "fuzz/tests/support.hpp"
#include "reference/rope.hpp"
#include "reference/tests/problems.hpp"

namespace attncheck::testing {
namespace {

Comparison compare_one(float got, double exact, double bound) {
  const Shape one{1, 1, 1, 1};
  return compare(Tensor<float>(one, got), {Tensor<double>(one, exact), Tensor<double>(one, bound)},
                 DType::kBf16);
}

TEST(Compare, TheBoundItselfPassesAndNothingBeyondIt) {
  EXPECT_EQ(compare_one(1.25F, 1, 0.25).wrong, 0);
  EXPECT_EQ(compare_one(1.25F, 1, 0.25).error_over_bound, 1);
  EXPECT_EQ(compare_one(std::nextafter(1.25F, 2.0F), 1, 0.25).wrong, 1);
  EXPECT_EQ(compare_one(1e-30F, 0, 0).wrong, 1);
}

TEST(Compare, NanAndInfinityNeverPassAFiniteBound) {
  for (const float got : {NAN, INFINITY, -INFINITY}) EXPECT_EQ(compare_one(got, 1, 1e300).wrong, 1);
  EXPECT_EQ(compare_one(1, 1, NAN).wrong + compare_one(2, 1, NAN).wrong, 1);
  EXPECT_EQ(compare_one(-INFINITY, -kInfinity, 0).wrong, 0);
  for (const float got : {NAN, INFINITY, -3e38F}) EXPECT_EQ(compare_one(got, -kInfinity, 0).wrong, 1);
}

TEST(Compare, ABoundThatZerosWouldPassIsInconclusive) {
  EXPECT_TRUE(compare_one(1, 1, 0.5).conclusive);
  EXPECT_FALSE(compare_one(1, 1, 2).conclusive);
  EXPECT_FALSE(compare_one(1, 1, kInfinity).conclusive);
  EXPECT_TRUE(compare_one(0, 0, 2).conclusive);
  EXPECT_TRUE(compare_one(0, 1e-17, 1e-3).conclusive);  // float64's noise on an exact zero
}

Results rounded_exactly(const PerOutput<Expected>& expected, DType type) {
  Results results;
  for (size_t output = 0; output < kOutputNames.size(); ++output) {
    const Tensor<double>& exact = each_output(expected)[output]->exact;
    Tensor<float>& got = *each_output(results)[output] = Tensor<float>(exact.shape());
    std::ranges::transform(exact.values(), got.values().begin(), [&](double value) {
      return round_to(output == 1 ? DType::kFp32 : type, static_cast<float>(value));
    });
  }
  return results;
}

TEST(Judge, PassesRoundedExactResultsAndFindsAnyOneBadElement) {
  for_all([] {
    AttentionProblem p = any_problem();
    p.dtype = static_cast<DType>(pick(0, 2));
    const auto expected = expect(p, {.model = {}, .empty_lse = EmptyLse::kMinusInf});
    Results results = rounded_exactly(expected, p.dtype);
    RC_ASSERT(!judge_attention(p, expected, results).failed());

    const auto output = static_cast<size_t>(pick(0, 4));
    const std::span got = each_output(results)[output]->values();
    const auto n = static_cast<size_t>(pick(0, std::ssize(got) - 1));
    const bool poisoned = pick(0, 1) == 1 || std::isinf(got[n]);
    got[n] =
        poisoned ? NAN : got[n] + static_cast<float>(2.5 * each_output(expected)[output]->bound.values()[n]);
    const Verdict verdict = judge_attention(p, expected, results);
    RC_ASSERT(verdict.failed() &&
              verdict.failure == (poisoned ? Failure::kNonFinite : Failure::kWrongValues));
    RC_ASSERT(verdict.detail.starts_with(std::string(kOutputNames[output]) + "["));
  });
}

TEST(Judge, RowsOutsideTheSampleMustStillBeFinite) {
  const AttentionProblem p = build_attention(case_of(R"("q_len": 8, "judged_rows": 2, "head_dim": 4)"));
  const auto expected = expect(p, {});
  AttentionProblem all_rows = p;
  all_rows.sampled_rows.clear();
  Results results{rounded_exactly(expect(all_rows, {}), p.dtype).out, {}, {}, {}, {}};
  const Verdict verdict = judge_attention(p, expected, results);
  EXPECT_EQ(verdict.outcome, Outcome::kPass);
  EXPECT_EQ(verdict.judged_share, 0.25);
  results.out(0, 0, 3, 1) = NAN;
  EXPECT_TRUE(mentions(judge_attention(p, expected, results).detail, "out[0,0,3,1]"));
}

TEST(Judge, RefusesResultsOfTheWrongShape) {
  const AttentionProblem p = build_attention(Case{});
  EXPECT_THROW(judge_attention(p, expect(p, {}), {Tensor<float>({1, 1, 1, 3}), {}, {}, {}, {}}), BadInput);
  EXPECT_THROW(judge_attention(p, expect(p, {}), {}), BadInput);
}

TEST(Judge, RopeIsBitForBitWithEitherFusion) {
  const RopeProblem p = build_rope(
      case_of(R"("op": "rope", "dtype": "fp16", "table_dtype": "fp32", "q_len": 800, "values": "outliers")"));
  Tensor<float> out = rotate(p, Fusion::kNone);
  ASSERT_FALSE(out == rotate(p, Fusion::kSine));
  EXPECT_EQ(judge_rope(p, out).outcome, Outcome::kPass);
  out(0, 0, 5, 5) = std::nextafter(out(0, 0, 5, 5), 9.0F);
  EXPECT_TRUE(judge_rope(p, out).failed());
}

TEST(Judge, RopeAllowsEitherZeroOnlyWhereAZeroIsSubtracted) {
  RopeProblem p = build_rope(case_of(R"("op": "rope", "head_dim": 2)"));
  p.x(0, 0, 0, 0) = p.x(0, 0, 0, 1) = 0;
  for (const Index channel : {0, 1}) {
    Tensor<float> out = rotate(p, Fusion::kSine);
    out(0, 0, 0, channel) = -out(0, 0, 0, channel);
    EXPECT_EQ(judge_rope(p, out).failed(), channel == 1);
  }
}

}  // namespace
}  // namespace attncheck::testing
