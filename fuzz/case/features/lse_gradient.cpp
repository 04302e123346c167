// A gradient that flows in through LSE, as when partial results are merged by it.
#include "fuzz/case/draws.hpp"
#include "fuzz/case/feature.hpp"

namespace attncheck {
namespace {

constexpr Stream kLseGradientStream{17};

bool can_have_dlse(const Case& c) { return c.backward && c.return_lse; }

class LseGradientFeature : public Feature {
 public:
  LseGradientFeature()
      : Feature({"dlse",
                 Kind::kGradient,
                 ATTNCHECK_D_LSE,
                 {},
                 {FieldBuilder("dlse", &Case::dlse).attention(can_have_dlse)},
                 {OperandBuilder("dlse", kForEachQuery, offsetof(attncheck_attention, d_lse),
                                 &AttentionProblem::d_lse, DType::kFp32)
                      .when([](const Case& c) { return c.dlse; })
                      .in_backward()},
                 {},
                 {},
                 "an LSE in base e of the whole denominator"}) {}

  bool is_used(const Case& c) const override { return c.dlse; }

  bool is_declared(const OpDeclaration& d) const override {
    return d.has(bits) && d.has(ATTNCHECK_LSE) && d.lse_base == ATTNCHECK_LSE_BASE_E && !d.has(kPartialLse);
  }

  void draw(Dice& dice, const OpDeclaration& /*declared*/, Index chance, Case& c) const override {
    c.dlse = can_have_dlse(c) && dice.percent(std::max<Index>(chance, 20));
  }

  void build(const Case& c, AttentionProblem& p) const override {
    p.d_lse = normal_tensor({c.batch, c.heads, c.q_len, 1}, Draw(c.seed, kLseGradientStream));
  }

  void vary(Priming priming, Case& c) const override {
    if (priming == Priming::kResults) c.dlse = !c.dlse;
  }

  FeatureArithmetic arithmetic() const override {
    return {{{"dlse",
              [](const AttentionProblem& p, const Shape& at) -> double {
                return p.d_lse(at[0], at[1], at[2], 0);
              }}},
            {{Juncture::kDelta, "row_delta = row_delta - dlse;"}}};
  }

  Mistakes mistakes(const Case& /*c*/) const override { return {}; }
};

}  // namespace

const Feature& lse_gradient_feature() {
  static const LseGradientFeature feature;
  return feature;
}

}  // namespace attncheck
