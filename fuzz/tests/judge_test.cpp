#include "fuzz/judge/judge.hpp"

#include "fuzz/case/precisions.hpp"
#include "fuzz/inputs/inputs.hpp"
#include "fuzz/judge/compare.hpp"
#include "fuzz/judge/suspect_rows.hpp"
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

TEST(Compare, ATensorIsInconclusiveOnceHalfOfItIsNotJudged) {
  const Shape shape{1, 1, 4, 1};
  Expected expected{Tensor<double>(shape, 1), Tensor<double>(shape, 0.01)};
  for (const Index unbounded : {1, 2, 3}) {
    expected.bound(0, 0, unbounded, 0) = kAnyFinite;
    const Comparison found = compare(Tensor<float>(shape, 1), expected, DType::kBf16);
    EXPECT_EQ(found.unjudged_share, 0.25 * static_cast<double>(unbounded));
    EXPECT_EQ(found.conclusive, unbounded == 1);
  }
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

TEST(Compare, FindsAnElementAnywhereInALongHead) {
  const Shape shape{1, 2, 90001, 3};
  const Expected expected{Tensor<double>(shape, 1), Tensor<double>(shape, 0.25)};
  for (const Shape at : {Shape{0, 0, 85, 1}, Shape{0, 1, 87382, 0}, Shape{0, 1, 90000, 2}}) {
    Tensor<float> got(shape, 1.125F);
    got(at[0], at[1], at[2], at[3]) = 1.1875F;
    EXPECT_EQ(compare(got, expected, DType::kBf16).error_over_bound, 0.75);
    got(at[0], at[1], at[2], at[3]) = 2;
    const Comparison found = compare(got, expected, DType::kBf16);
    EXPECT_EQ(std::tuple(found.wrong, found.at, found.relative_error), std::tuple(1, at, 0.375));
  }
}

TEST(Judge, AHeadAtATimeGivesTheSameVerdict) {
  for_all([] {
    const AttentionProblem p = any_problem();
    const Conventions conventions{.model = {}, .empty_lse = EmptyLse::kMinusInf};
    Results results = rounded_exactly(expect(p, conventions), p.dtype);
    if (const Index wrong = pick(0, 2); wrong > 0) {
      const std::span got = (wrong == 1 ? results.dk : results.dv).values();
      got[static_cast<size_t>(pick(0, std::ssize(got) - 1))] += 100;
    }
    const auto facts = [](const Verdict& v) {
      return std::tuple(v.outcome, v.detail, v.error_over_bound, v.unjudged_share, v.relative_error);
    };
    RC_ASSERT(facts(judge_attention_by_head(p, conventions, results, static_cast<int>(pick(1, 3)))) ==
              facts(judge_attention(p, expect(p, conventions, results.lse), results)));
  });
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

Results on_all_rows(AttentionProblem p) {
  p.sampled_rows.clear();
  return rounded_exactly(expect(p, {}), p.dtype);
}

TEST(Judge, AWrongRowOutsideTheSampleFails) {
  const AttentionProblem sampled = build_attention(case_of(
      R"("heads": 2, "q_len": 300, "judged_rows": 4, "head_dim": 8, "backward": true, "values": "offset")"));
  const Results right = on_all_rows(sampled);
  const auto verdict_on = [&](const Results& results) {
    AttentionProblem p = sampled;
    add_suspect_rows(p, results);
    return judge_attention(p, expect(p, {}), results);
  };
  EXPECT_EQ(verdict_on(right).outcome, Outcome::kPass);
  EXPECT_EQ(verdict_on(right).judged_share, 4.0 / 300);

  constexpr Index kFirst = 201;
  struct Change {
    size_t output;
    float factor, addend;
  };
  for (const Change change : {Change{0, 0, 0},
                              {0, -1, 0},
                              {0, 0.5, 0},
                              {0, 100, 0},
                              {0, 1, NAN},
                              {1, 0, 0},
                              {1, 1, 5},
                              {1, 1, NAN},
                              {1, 1, -INFINITY},
                              {2, 1, 1e-3},
                              {2, 1, NAN}}) {
    for (const Index rows : {1, 16}) {
      ASSERT_EQ(std::ranges::lower_bound(sampled.sampled_rows, kFirst),
                std::ranges::lower_bound(sampled.sampled_rows, kFirst + rows));
      Results wrong = right;
      Tensor<float>& result = *each_output(wrong)[change.output];
      for (float& value : std::span(result.row(0, 1, kFirst), static_cast<size_t>(rows * result.columns())))
        value = value * change.factor + change.addend;
      const Verdict verdict = verdict_on(wrong);
      EXPECT_TRUE(verdict.failed() &&
                  verdict.detail.starts_with(std::string(kOutputNames[change.output]) + "[0,1,2"))
          << kOutputNames[change.output] << " * " << change.factor << " + " << change.addend << " on " << rows
          << " rows";
    }
  }
}

TEST(Judge, ARowWithoutABoundTakesOnlyThoseOfItsOwnKeysAndAllowsNoNan) {
  AttentionProblem p = plain_problem(1, 1, 1, 8, 8, 4, 4, 0);
  p.causal = true;
  p.bias = Tensor<float>({1, 1, 8, 8});
  p.bias(0, 0, 0, 0) = static_cast<float>(-largest_finite(DType::kBf16));
  const auto expected = expect(p, {});
  const Results right = rounded_exactly(expected, p.dtype);
  EXPECT_EQ(judge_attention(p, expected, right).outcome, Outcome::kPass);
  EXPECT_EQ(judge_attention(p, expected, right).unjudged_share[4], 0.125);
  for (size_t output = 0; output < kOutputNames.size(); ++output) {
    if (each_output(right)[output]->empty()) continue;
    for (const auto& [row, error] : {std::pair{0, NAN}, {1, 1.0F}}) {
      Results wrong = right;
      (*each_output(wrong)[output])(0, 0, row, 0) += error;
      EXPECT_TRUE(judge_attention(p, expected, wrong).failed()) << kOutputNames[output] << ", row " << row;
    }
  }
}

TEST(Judge, AnEmptyRowsLseMayBeAnythingButNan) {
  AttentionProblem p = plain_problem(1, 1, 1, 1, 2, 4, 4, 0);
  p.kv_lens = {0};
  const auto expected = expect(p, {.model = {}, .empty_lse = EmptyLse::kAny});
  Results results = rounded_exactly(expected, p.dtype);
  for (const float lse : {-INFINITY, INFINITY, 0.0F, NAN}) {
    results.lse(0, 0, 0, 0) = lse;
    EXPECT_EQ(judge_attention(p, expected, results).failed(), std::isnan(lse));
  }
}

TEST(Judge, EachDeclaredRoundingHasItsBitAndSaysWhatItStopsTesting) {
  EXPECT_EQ(untested_under({}), "");
  for (size_t n = 0; n < kDeclarableRoundings.size(); ++n) {
    OpDeclaration declared;
    declared.precision = 1U << n;
    const DeclarableRounding& rounding = kDeclarableRoundings[n];
    EXPECT_EQ(untested_under(declared.model().precision),
              std::string("\"") + rounding.name + "\" stops testing " + rounding.untested + ".");
  }
}

TEST(Judge, ARoundingOfTheBackwardPassLeavesTheForwardBoundsAlone) {
  const AttentionProblem p = plain_problem(1, 1, 1, 40, 100, 4, 4, 0);
  const auto plain = expect(p, {});
  const auto backward = expect(p, {.model = {.precision = {.dp = true, .partials = true, .delta = true}}});
  EXPECT_TRUE(backward.out.bound == plain.out.bound && backward.lse.bound == plain.lse.bound);
  const auto forward = expect(p, {.model = {.precision = {.out_partials = true}}});
  EXPECT_TRUE(forward.dv.bound == plain.dv.bound && forward.out.bound != plain.out.bound);
}

TEST(Judge, TheProbableBoundOnlyNarrowsAndIsTheSameOnAnyThreads) {
  for_all([] {
    AttentionProblem p = any_problem();
    p.dtype = static_cast<DType>(pick(0, 2));
    const auto worst_case = expect(p, {});
    const Results results = rounded_exactly(worst_case, p.dtype);
    const auto probable = expect_probable(p, {}, results), on_three = expect_probable(p, {}, results, 3);
    RC_ASSERT(!judge_attention(p, probable, results).failed());
    for (size_t output = 0; output < kOutputNames.size(); ++output) {
      const Tensor<double>& bound = each_output(probable)[output]->bound;
      RC_ASSERT(std::ranges::equal(bound.values(), each_output(worst_case)[output]->bound.values(),
                                   std::less_equal{}));
      RC_ASSERT(bound == each_output(on_three)[output]->bound);
    }
  });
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
