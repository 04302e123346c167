#include "reference/bad_input.hpp"
#include "reference/float_mode.hpp"
#include "reference/masks.hpp"
#include "reference/tests/problems.hpp"

namespace attncheck::testing {
namespace {

// Scores 0 and ln 3 give weights 1/4 and 3/4.
AttentionProblem two_keys() {
  AttentionProblem p = plain_problem(1, 1, 1, 1, 2, 1, 1, 0);
  p.scale = std::log(3.0F);
  p.q(0, 0, 0, 0) = p.d_out(0, 0, 0, 0) = p.k(0, 0, 1, 0) = 1;
  p.k(0, 0, 0, 0) = p.v(0, 0, 0, 0) = 0;
  p.v(0, 0, 1, 0) = 4;
  return p;
}

TEST(Attention, MatchesAHandComputedExample) {
  const auto got = expect_attention(two_keys());
  const double ds = 0.75 * std::log(3.0);  // 3/4 (4 - 3), times the scale
  EXPECT_NEAR(got.out.exact(0, 0, 0, 0), 3, 1e-7);
  EXPECT_NEAR(got.lse.exact(0, 0, 0, 0), std::log(4.0), 1e-7);
  EXPECT_NEAR(got.dq.exact(0, 0, 0, 0), ds, 1e-7);
  EXPECT_NEAR(got.dk.exact(0, 0, 0, 0), -ds, 1e-7);
  EXPECT_NEAR(got.dv.exact(0, 0, 1, 0), 0.75, 1e-7);
}

TEST(Attention, TheBoundIsOneRoundingOfTheWeightsAndOneOfTheResult) {
  // u P|V| = 3 * 2^-8, and half a unit in the last place of 3 is 2^-7.
  EXPECT_NEAR(expect_attention(two_keys()).out.bound(0, 0, 0, 0), 3 * 0x1p-8 + 0x1p-7, 1e-4);
}

TEST(Attention, AnEmptyRowIsZeroOrTheMeanAndMovesNoScore) {
  AttentionProblem p = two_keys();
  p.kv_lens = {0};
  const auto zero = expect_attention(p);
  EXPECT_EQ(zero.out.exact(0, 0, 0, 0), 0);
  EXPECT_LT(zero.out.bound(0, 0, 0, 0), 1e-36);
  EXPECT_EQ(zero.lse.exact(0, 0, 0, 0), -kInfinity);
  EXPECT_EQ(zero.dv.exact(0, 0, 1, 0), 0);
  const auto mean = expect_attention(p, {.precision = {}, .empty_rows = EmptyRows::kMean});
  EXPECT_EQ(mean.out.exact(0, 0, 0, 0), 2);
  EXPECT_EQ(mean.dv.exact(0, 0, 1, 0), 0.5);
  EXPECT_EQ(mean.dq.exact(0, 0, 0, 0), 0);
}

TEST(Attention, ScoresThatFloat32CannotTellApartHaveNoBound) {
  AttentionProblem p = two_keys();
  p.bias = Tensor<float>({1, 1, 1, 2}, -1e30F);
  const auto got = expect_attention(p);
  EXPECT_EQ(got.out.bound(0, 0, 0, 0), kAnyFinite);
  EXPECT_EQ(got.dv.bound(0, 0, 0, 0), kAnyFinite);

  p.bias(0, 0, 0, 1) = 0;  // now the other key only drops out
  EXPECT_LT(expect_attention(p).out.bound(0, 0, 0, 0), 0.04);
}

TEST(Attention, RefusesTensorsThatDoNotFit) {
  const std::vector<std::function<void(AttentionProblem&)>> mistakes{
      [](AttentionProblem& p) {
        p.k = filled({1, 1, 2, 3}, 0);
      },
      [](AttentionProblem& p) {
        p.v = filled({1, 1, 3, 1}, 0);
      },
      [](AttentionProblem& p) {
        p.bias = filled({1, 1, 2, 2}, 0);
      },
      [](AttentionProblem& p) {
        p.kv_lens = {1, 1};
      },
      [](AttentionProblem& p) { p.v(0, 0, 0, 0) = NAN; },
      [](AttentionProblem& p) { p.scale = INFINITY; },
      [](AttentionProblem& p) { p.sampled_rows = {1}; },
      [](AttentionProblem& p) {
        p.q_segments = Tensor<int32_t>({1, 1, 1, 1});
      }};
  for (const auto& mistake : mistakes) {
    AttentionProblem p = two_keys();
    mistake(p);
    EXPECT_THROW(expect_attention(p), BadInput);
  }
}

TEST(Attention, IgnoresTheCallersRoundingMode) {
  const AttentionProblem p = plain_problem(1, 1, 1, 5, 5, 4, 4, 1);
  const auto usual = expect_attention(p);
  const DefaultFloatMode restored;
  std::fesetround(FE_UPWARD);
  EXPECT_TRUE(expect_attention(p).out.exact == usual.out.exact);
}

std::string picture(const AttentionProblem& p) {
  std::string rows;
  std::vector<uint8_t> visible(static_cast<size_t>(p.k.rows()));
  for (Index i = 0; i < p.q.rows(); ++i) {
    visible_keys(p, 0, 0, i, visible);
    for (const uint8_t seen : visible) rows += seen != 0 ? 'x' : '.';
    rows += ' ';
  }
  return rows;
}

TEST(Masks, FollowTheirDefinitions) {
  AttentionProblem p = plain_problem(1, 1, 1, 3, 5, 1, 1, 0);
  p.causal = true;
  EXPECT_EQ(picture(p), "x.... xx... xxx.. ");
  p.prefix = 2;
  EXPECT_EQ(picture(p), "xx... xx... xxx.. ");
  p.q_offset = 2;
  EXPECT_EQ(picture(p), "xxx.. xxxx. xxxxx ");
  p.window_left = 1;
  EXPECT_EQ(picture(p), ".xx.. ..xx. ...xx ");
  p.causal = false;
  p.window_right = 1;
  EXPECT_EQ(picture(p), ".xxx. ..xxx ...xx ");
  p.kv_lens = {3};
  EXPECT_EQ(picture(p), ".xx.. ..x.. ..... ");
}

}  // namespace
}  // namespace attncheck::testing
