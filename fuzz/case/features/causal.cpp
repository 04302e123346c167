// A query sees no key after its own position.
#include "fuzz/case/feature.hpp"
#include "fuzz/case/features/common.hpp"

namespace attncheck {
namespace {

class CausalFeature : public Feature {
 public:
  CausalFeature()
      : Feature({"causal",
                 Kind::kVisibility,
                 ATTNCHECK_CAUSAL,
                 {{"causal", ATTNCHECK_CAUSAL, {"causal"}, {"is_causal"}}},
                 {FieldBuilder("causal", &Case::causal).attention()},
                 {},
                 {{"causal", &AttentionProblem::causal, &attncheck_attention::causal}}}) {}

  bool is_used(const Case& c) const override { return c.causal; }

  // It is common even in the plainest calls.
  void draw(Dice& dice, const OpDeclaration& /*declared*/, Index /*chance*/, Case& c) const override {
    c.causal = dice.percent(40);
  }

  void build(const Case& /*c*/, AttentionProblem& p) const override { p.causal = true; }

  void vary(Priming priming, Case& c) const override {
    if (varies(priming, Priming::kCausal)) c.causal = !c.causal;
  }

  Mistakes mistakes(const Case& /*c*/) const override { return {}; }

  std::vector<TellingCases> telling_cases() const override {
    return {{"causal_align", {"causal=true", "q_len<kv_len", "q_len>1"}},
            {"causal_align", {"causal=true", "q_len!=kv_len"}},
            {"causal_align", {"causal=true", "kv_lens!=none", "kv_lens!=full", "q_len>1", "q_len<kv_len"}}};
  }
};

}  // namespace

const Feature& causal_feature() {
  static const CausalFeature feature;
  return feature;
}

}  // namespace attncheck
