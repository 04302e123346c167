#include "reference/rope.hpp"

#include "reference/bad_input.hpp"
#include "reference/tests/problems.hpp"

namespace attncheck::testing {
namespace {

RopeProblem one_row(const std::vector<float>& x, float cos, float sin) {
  const auto dim = std::ssize(x);
  RopeProblem p{.x = Tensor<float>({1, 1, 1, dim}),
                .cos = Tensor<float>({1, 1, 1, dim / 2}, cos),
                .sin = Tensor<float>({1, 1, 1, dim / 2}, sin)};
  std::ranges::copy(x, p.x.values().begin());
  return p;
}

TEST(Rope, TheOrderedFormRoundsTheCosineProductFirst) {
  // (1 + 2^-7)^2 = 1 + 2^-6 + 2^-14, whose last term BF16 drops.
  RopeProblem p = one_row({1 + 0x1p-7F, 1}, 1 + 0x1p-7F, 1);
  EXPECT_EQ(rotate(p, Fusion::kSine)(0, 0, 0, 0), 0x1p-6F);
  p = one_row({1 + 0x1p-7F, 1}, 1 + 0x1p-7F, 1 + 0x1p-6F);
  EXPECT_EQ(rotate(p, Fusion::kSine)(0, 0, 0, 0), 0);
  p.rounding = Rounding::kSingle;
  EXPECT_EQ(rotate(p, Fusion::kSine)(0, 0, 0, 0), 0x1p-14F);
}

TEST(Rope, FusionShowsWithFloat32Tables) {
  // 3 * float(1/3) is 1 + 2^-25, which only a fused product keeps.
  RopeProblem p = one_row({1, 3}, 1, 1.0F / 3);
  p.table_dtype = DType::kFp32;
  EXPECT_EQ(rotate(p, Fusion::kSine)(0, 0, 0, 0), -0x1p-25F);
  EXPECT_EQ(rotate(p, Fusion::kNone)(0, 0, 0, 0), 0);
}

TEST(Rope, PairsChannelsAsDeclared) {
  RopeProblem p = one_row({1, 2, 3, 4}, 0, 1);
  EXPECT_TRUE(std::ranges::equal(rotate(p, Fusion::kSine).values(), std::vector<float>{-3, -4, 1, 2}));
  p.pairing = Pairing::kInterleaved;
  EXPECT_TRUE(std::ranges::equal(rotate(p, Fusion::kSine).values(), std::vector<float>{-2, 1, -4, 3}));
}

TEST(Rope, RefusesMismatchedTables) {
  for (const Shape& table : {Shape{2, 1, 1, 2}, Shape{1, 2, 1, 2}, Shape{1, 1, 2, 2}, Shape{1, 1, 1, 4}}) {
    RopeProblem p = one_row({1, 2, 3, 4}, 0, 1);
    p.sin = Tensor<float>(table);
    EXPECT_THROW(rotate(p, Fusion::kSine), BadInput);
    std::swap(p.cos, p.sin);
    EXPECT_THROW(expect_rope(p), BadInput);
  }
}

TEST(Rope, EveryOrderLiesWithinTheBoundForAny) {
  for_all([] {
    const Index seed = pick(0, 1000);
    RopeProblem p{.x = filled({1, 2, 3, 6}, seed),
                  .cos = filled({1, 2, 3, 3}, seed + 1),
                  .sin = filled({1, 2, 3, 3}, seed + 2)};
    p.rounding = static_cast<Rounding>(pick(0, 1));
    const Expected any = expect_rope(p);
    for (const Fusion fusion : allowed_fusions(p)) {
      const Tensor<float> out = rotate(p, fusion);
      for (size_t n = 0; n < out.values().size(); ++n)
        RC_ASSERT(std::abs(out.values()[n] - any.exact.values()[n]) <= any.bound.values()[n]);
    }
  });
}

TEST(Formats, HalfAUnitInTheLastPlace) {
  EXPECT_EQ(rounding_error(DType::kBf16, 1.99), 0x1p-8);
  EXPECT_EQ(rounding_error(DType::kBf16, 2), 0x1p-7);
  EXPECT_EQ(rounding_error(DType::kFp16, 1e-7), 0x1p-25);
  EXPECT_EQ(rounding_error(DType::kFp16, 65505), kInfinity);
  EXPECT_EQ(rounding_error(DType::kFp32, NAN), kInfinity);
}

}  // namespace
}  // namespace attncheck::testing
