// Scores become softcap * tanh(score / softcap).
#include "fuzz/case/feature.hpp"
#include "fuzz/case/features/common.hpp"

namespace attncheck {
namespace {

void cap_before_scaling(AttentionProblem& p) {
  if (p.softcap && p.scale != 0) *p.softcap *= std::abs(p.scale);
}

void clamp_scores(AttentionProblem& p) {
  const Scores scores = scores_of(p);
  const double cap = p.softcap.value_or(0);
  add_to_scores(
      p, [&](auto... at) { return std::clamp(scores.dot(at...), -cap, cap) - cap * scores.tanh(at...); });
}

// What another feature adds to the scores is capped with them.
void cap_with(const Feature& other, AttentionProblem& p) {
  const Tensor<double> with = scores_of(p).whole;
  other.turn_off(p);
  const Scores without = unmasked_scores(p);
  const double cap = p.softcap.value_or(1);
  add_to_scores(p, [&](auto... at) {
    if (with(at...) == -kInfinity) return -kInfinity;
    const double added = with(at...) - without.whole(at...);
    return cap * (std::tanh((without.dot(at...) + added) / cap) - without.tanh(at...));
  });
}

void read_softcap(const ModelKeys& model, Case& c) {
  c.softcap = model.positive({"attn_logit_softcapping", "attn_logit_softcap", "attention_logit_cap"});
}

class SoftcapFeature : public Feature {
 public:
  SoftcapFeature()
      : Feature({"softcap",
                 Kind::kWeights,
                 ATTNCHECK_SOFTCAP,
                 {{"softcap", ATTNCHECK_SOFTCAP, {"softcap"}}},
                 {FieldBuilder("softcap", &Case::softcap).attention()},
                 {},
                 {{"softcap", &AttentionProblem::softcap, &attncheck_attention::softcap, 0}}}) {}

  bool is_used(const Case& c) const override { return c.softcap.has_value(); }

  void draw(Dice& dice, const OpDeclaration& /*declared*/, Index chance, Case& c) const override {
    if (!dice.percent(chance)) return;
    const double any = static_cast<double>(dice.log_between(4, 4095)) / 8;
    c.softcap = dice.weighted<double>({{1, 0.5}, {2, 2}, {2, 5}, {2, 30}, {2, 50}, {1, 1000}, {3, any}});
  }

  void build(const Case& c, AttentionProblem& p) const override {
    p.softcap = static_cast<float>(c.softcap.value_or(0));
  }

  void vary(Priming priming, Case& c) const override {
    if (varies(priming, Priming::kSoftcap)) c.softcap = c.softcap == 1.0 ? 2 : 1;
  }

  const char* contradiction(const Case& c) const override {
    return static_cast<float>(c.softcap.value_or(1)) > 0 ? nullptr
                                                         : "softcap must be above 0; leave it out for none";
  }

  Mistakes mistakes(const Case& c) const override {
    Mistakes list{{"softcap-before-scale"_id, cap_before_scaling}, {"softcap-clamps"_id, clamp_scores}};
    for (const Feature* other : features()) {
      list.push_back({{"before-softcap"_id, other->name},
                      [other](AttentionProblem& p) { cap_with(*other, p); },
                      other->kind == Kind::kWeights && !other->operands.empty() && other->is_used(c)});
    }
    return list;
  }

  FeatureArithmetic arithmetic() const override {
    return {{{"softcap",
              [](const AttentionProblem& p, const Shape&) -> double { return p.softcap.value_or(1); }}},
            {{Juncture::kScore, "tanh = tanh(score / softcap); score = softcap * tanh;"},
             {Juncture::kScoreGradient, "ds = ds * (1 - tanh * tanh);"}}};
  }

  std::vector<BackwardMistake> backward_mistakes() const override {
    return {
        {"softcap-derivative-missing"_id, [](const AttentionProblem&, Index, Recomputed& r) { r.tanh = 0; }}};
  }

  std::vector<RangeMistake> range_mistakes() const override {
    const auto is_far_past_cap = [](const AttentionProblem& p, const RowScores& row) {
      return p.softcap && row.top_dot / *p.softcap > (p.dtype == DType::kFp16 ? 5 : 40);
    };
    const auto raise_cap = [](AttentionProblem& p) { p.softcap = p.softcap.value_or(1) * 0x1p16F; };
    return {{"tanh-overflows"_id, is_far_past_cap, raise_cap, false}};
  }

  std::optional<ModelOption> model_option() const override { return ModelOption{read_softcap, "a softcap"}; }
};

}  // namespace

const Feature& softcap_feature() {
  static const SoftcapFeature feature;
  return feature;
}

}  // namespace attncheck
