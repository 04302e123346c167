// The factor on q.k.
#include "fuzz/case/feature.hpp"
#include "fuzz/case/features/common.hpp"
#include "fuzz/case/unusual.hpp"

namespace attncheck {
namespace {

void read_scale(const ModelKeys& model, Case& c) {
  c.scale = model.positive({"attention_multiplier", "softmax_scale"});
  if (const auto scalar = model.positive({"query_pre_attn_scalar"})) c.scale = 1 / std::sqrt(*scalar);
  // These do not scale their scores.
  if (model.is_one_of({"t5", "mt5", "umt5", "gpt_neo", "gemma3n_text", "gemma4_text"})) c.scale = 1;
}

class ScaleFeature : public Feature {
 public:
  ScaleFeature()
      : Feature({"scale",
                 Kind::kWeights,
                 ATTNCHECK_SCALE,
                 {{.name = "scale",
                   .declares = ATTNCHECK_SCALE,
                   .fields = {"scale"},
                   .synonyms = {"sm_scale", "softmax_scale"},
                   .in_transformers = {"scaling"}}},
                 {FieldBuilder("scale", &Case::scale).attention()},
                 {},
                 {{"scale", &AttentionProblem::scale, &attncheck_attention::scale}}}) {}

  bool is_used(const Case& c) const override { return c.scale.has_value(); }

  void draw(Dice& dice, const OpDeclaration& /*declared*/, Index chance, Case& c) const override {
    if (!dice.percent(chance)) return;
    const double near =
        c.default_scale() * std::ldexp(1 + dice.uniform(), static_cast<int>(dice.between(-3, 1)));
    const double tiny = std::ldexp(1 + dice.uniform(), static_cast<int>(dice.between(-40, -8)));
    const double size =
        dice.weighted<double>({{10, near}, {3, 1}, {2, 0}, {1, tiny}, {2, 1 + 7 * dice.uniform()}});
    c.scale = static_cast<float>(size > 0 && dice.percent(25) ? -size : size);
  }

  void build(const Case& c, AttentionProblem& p) const override {
    p.scale = static_cast<float>(c.scale.value_or(0));
  }

  void vary(Priming priming, Case& c) const override {
    if (varies(priming, Priming::kScale))
      c.scale = c.scale == 0.0 ? 1 : c.scale.value_or(c.default_scale()) / 2;
  }

  Statement unusual_input(const Case& c) const override {
    return c.scale < 0.0          ? "unusual-negative-scale"_id
           : c.scale < kTinyScale ? "unusual-tiny-scale"_id
                                  : Statement();
  }

  Mistakes mistakes(const Case& /*c*/) const override {
    return {{"scale-replaced"_id,
             [](AttentionProblem& p) {
               p.scale = static_cast<float>(1 / std::sqrt(static_cast<double>(p.q.columns())));
             }},
            {"scale-sign-dropped"_id, [](AttentionProblem& p) { p.scale = std::abs(p.scale); }}};
  }

  std::optional<ModelOption> model_option() const override { return ModelOption{read_scale}; }
};

}  // namespace

const Feature& scale_feature() {
  static const ScaleFeature feature;
  return feature;
}

}  // namespace attncheck
