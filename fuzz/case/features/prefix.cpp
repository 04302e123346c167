// Under a causal mask, every query sees the first keys.
#include "fuzz/case/feature.hpp"
#include "fuzz/case/features/common.hpp"

namespace attncheck {
namespace {

class PrefixFeature : public Feature {
 public:
  PrefixFeature()
      : Feature({"prefix",
                 Kind::kVisibility,
                 ATTNCHECK_PREFIX,
                 {{"prefix", ATTNCHECK_PREFIX, {"prefix"}, {}, "causal"}},
                 {FieldBuilder("prefix", &Case::prefix).from(0).attention([](const Case& c) {
                   return c.causal;
                 })},
                 {},
                 {{"prefix", &AttentionProblem::prefix, &attncheck_attention::prefix, 0}}}) {}

  bool is_used(const Case& c) const override { return c.prefix > 0; }

  bool is_declared(const OpDeclaration& d) const override { return d.has(bits) && d.has(ATTNCHECK_CAUSAL); }

  void draw(Dice& dice, const OpDeclaration& /*declared*/, Index chance, Case& c) const override {
    if (c.causal && dice.percent(2 * chance)) c.prefix = draw_reach(dice, c);
  }

  void build(const Case& c, AttentionProblem& p) const override { p.prefix = c.prefix; }

  void vary(Priming priming, Case& c) const override {
    if (varies(priming, Priming::kPrefix)) c.prefix = c.prefix > 0 ? c.prefix / 2 : c.kv_len;
  }

  const char* contradiction(const Case& c) const override {
    return c.prefix > 0 && !c.causal ? "prefix needs causal to be true" : nullptr;
  }

  Statement unusual_input(const Case& c) const override { return unusual_reach(c.prefix); }

  Mistakes mistakes(const Case& /*c*/) const override { return {}; }
};

}  // namespace

const Feature& prefix_feature() {
  static const PrefixFeature feature;
  return feature;
}

}  // namespace attncheck
