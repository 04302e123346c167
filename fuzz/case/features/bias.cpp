// A tensor is added to the scores.
#include "fuzz/case/feature.hpp"
#include "fuzz/case/features/common.hpp"
#include "fuzz/case/features/patterns.hpp"

namespace attncheck {
namespace {

constexpr Stream kBiasStream{6}, kBiasMaskStream{15};

bool has_bias(const Case& c) { return c.bias != Bias::kNone; }

Tensor<float> draw_bias(const Case& c) {
  const float hidden = c.bias == Bias::kLowest ? static_cast<float>(-largest_finite(c.bias_dtype))
                                               : -std::numeric_limits<float>::infinity();
  const bool has_pattern = c.bias_mask != Mask::kNone;
  Tensor<float> bias =
      draw_tensor<float>(pair_shape(c, c.bias_axes), Draw(c.seed, kBiasStream), [&](const Draw& draw) {
        switch (c.bias) {
          case Bias::kLarge: return 8 * draw.normal();
          case Bias::kShifted: return draw.normal() - 1e4F;
          case Bias::kMinusInf: return !has_pattern && draw[0].one_in(3) ? hidden : draw.normal();
          case Bias::kLowest: return !has_pattern && draw[0].one_in(3) ? hidden : 0.0F;
          default: return draw.normal();
        }
      });
  if (has_pattern && hides_keys(c.bias)) {
    const Tensor<uint8_t> mask = draw_mask(c, c.bias_mask, c.bias_axes, kBiasMaskStream);
    std::ranges::transform(mask.values(), bias.values(), bias.values().begin(),
                           [&](uint8_t visible, float value) { return visible != 0 ? value : hidden; });
  }
  if (c.bias == Bias::kLowest) {
    // An additive mask. A row that is all `lowest` has no meaning in float32, so keep each query's own key.
    for_each_row(bias.shape(), [&](Index b, Index h, Index i) {
      bias(b, h, i, std::clamp<Index>(i + c.q_offset(), 0, c.kv_len - 1)) = 0;
    });
  }
  round_in_place(c.bias_dtype, bias.values());
  return bias;
}

// Its bytes, read as Q's type. What lies past them is unknown, and left as it should be.
void misread(AttentionProblem& p) {
  const std::span values = p.bias.values();
  std::vector<std::byte> bytes(values.size() * static_cast<size_t>(element_bytes(p.bias_dtype)));
  encode(p.bias_dtype, values, bytes.data());
  decode(p.dtype, bytes.data(),
         values.first(std::min(values.size(), bytes.size() / static_cast<size_t>(element_bytes(p.dtype)))));
}

class BiasFeature : public Feature {
 public:
  BiasFeature()
      : Feature(
            {"bias",
             Kind::kWeights,
             ATTNCHECK_BIAS,
             {{"bias", ATTNCHECK_BIAS, {"bias", "bias_axes", "bias_dtype"}, {"attn_bias"}}},
             {FieldBuilder("bias", &Case::bias, {"none", "normal", "large", "shifted", "minus-inf", "lowest"})
                  .attention(),
              pattern_field("bias_mask", &Case::bias_mask).attention([](const Case& c) {
                return hides_keys(c.bias);
              }),
              axes_field("bias_axes", &Case::bias_axes).attention(has_bias),
              FieldBuilder("bias_dtype", &Case::bias_dtype).attention(has_bias).follows_dtype(),
              FieldBuilder("bias_view", &Case::bias_view).attention(has_bias)},
             {OperandBuilder("bias", kForEachPair, offsetof(attncheck_attention, bias),
                             &AttentionProblem::bias, &AttentionProblem::bias_dtype, &Case::bias_dtype)
                  .when(has_bias)
                  .shared_but_for(&Case::bias_axes)
                  .viewed(&Case::bias_view)},
             {}}) {}

  bool is_used(const Case& c) const override { return has_bias(c); }

  const char* undeclared_field(const OpDeclaration& d, const Case& c) const override {
    return !d.has(bits) ? "bias" : d.takes_side_type(c, c.bias_dtype) ? nullptr : "bias_dtype";
  }

  void draw(Dice& dice, const OpDeclaration& d, Index chance, Case& c) const override {
    // --where may turn the bias on later.
    c.bias_dtype = dice.side_type(d, c.dtype);
    c.bias_axes = dice.enum_between(Axes::kNone, Axes::kBoth);
    if (!dice.percent(chance)) return;
    // Most biases in use are masks that were turned into numbers.
    c.bias = dice.weighted<Bias>({{7, Bias::kNormal},
                                  {3, Bias::kLarge},
                                  {3, Bias::kShifted},
                                  {5, Bias::kMinusInf},
                                  {3, Bias::kLowest}});
    if (dice.percent(75)) c.bias_mask = draw_pattern(dice, c);
  }

  void build(const Case& c, AttentionProblem& p) const override {
    p.bias = draw_bias(c);
    p.bias_dtype = c.bias_dtype;
    repeat_for_view(p.bias, c.bias_view);
  }

  void vary(Priming priming, Case& c) const override {
    if (has_few_pairs(c)) toggle_side_tensor(priming, c.bias, Bias::kNormal);
  }

  Statement unusual_input(const Case& c) const override {
    return c.bias == Bias::kShifted || c.bias == Bias::kLowest ? "unusual-huge-bias"_id : Statement();
  }

  FeatureArithmetic arithmetic() const override {
    return {{{"bias",
              [](const AttentionProblem& p, const Shape& at) -> double {
                return p.bias(at[0], at[1], at[2], at[3]);
              }}},
            {{Juncture::kScore, "score = score + bias;"}}};
  }

  Mistakes mistakes(const Case& c) const override {
    const auto lose_infinities = [](AttentionProblem& p) {
      std::ranges::replace(p.bias.values(), -kInfinity, 0.0F);
    };
    return {{"bias-misread"_id, misread, c.bias_dtype != c.dtype},
            {"minus-inf-as-zero"_id, lose_infinities, c.bias == Bias::kMinusInf}};
  }
};

}  // namespace

const Feature& bias_feature() {
  static const BiasFeature feature;
  return feature;
}

}  // namespace attncheck
