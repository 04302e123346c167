// The gradient of a bias that is learnt, summed over the batch rows and heads that share it.
#include "fuzz/case/feature.hpp"

namespace attncheck {
namespace {

bool can_have_dbias(const Case& c) { return c.backward && c.bias != Bias::kNone; }

class BiasGradientFeature : public Feature {
 public:
  BiasGradientFeature()
      : Feature({"dbias",
                 Kind::kGradient,
                 ATTNCHECK_D_BIAS,
                 {},
                 {FieldBuilder("dbias", &Case::dbias).attention(can_have_dbias)},
                 {OperandBuilder(kDbiasIndex, offsetof(attncheck_attention, d_bias), &Case::bias_dtype)
                      .when([](const Case& c) { return c.dbias; })
                      .shared_but_for(&Case::bias_axes)
                      .wanted_by(&AttentionProblem::wants_dbias)},
                 {},
                 {},
                 "a bias"}) {}

  bool is_used(const Case& c) const override { return c.dbias; }
  bool is_declared(const OpDeclaration& d) const override { return d.has(bits) && d.has(ATTNCHECK_BIAS); }

  void draw(Dice& dice, const OpDeclaration& /*declared*/, Index /*chance*/, Case& c) const override {
    c.dbias = can_have_dbias(c) && dice.percent(60);
  }

  void build(const Case& /*c*/, AttentionProblem& p) const override { p.wants_dbias = true; }

  void vary(Priming priming, Case& c) const override {
    if (priming == Priming::kResults) c.dbias = !c.dbias;
  }

  Mistakes mistakes(const Case& /*c*/) const override { return {}; }
};

}  // namespace

const Feature& bias_gradient_feature() {
  static const BiasGradientFeature feature;
  return feature;
}

}  // namespace attncheck
