// A logit for each query head that joins the softmax's denominator alone, and its gradient.
#include <map>

#include "fuzz/case/draws.hpp"
#include "fuzz/case/feature.hpp"
#include "fuzz/case/features/common.hpp"

namespace attncheck {
namespace {

constexpr Stream kSinkStream{16};

bool has_sinks(const Case& c) { return c.sinks != Sinks::kNone; }

// The usual ones lie from 0 to about the LSE of a whole row, so that they hold a share of some rows' weight.
float draw_sink(const Case& c, Index h) {
  const Draw draw = Draw(c.seed, kSinkStream)[h];
  if (c.sinks == Sinks::kExtreme)
    return std::array{-1e4F, -100.0F, 100.0F, 1e4F}[draw[0].below(4)] + draw.normal();
  const float whole_row = 0.7F * static_cast<float>(std::bit_width(static_cast<uint64_t>(c.kv_len)));
  return draw.normal() + (draw[0].one_in(4) ? 0 : whole_row);
}

void read_sinks(const ModelKeys& model, Case& c) {
  // These have no key that says so.
  if (model.is_one_of({"gpt_oss", "deepseek_v4", "flint", "granite_swa", "granitemoe_swa", "hy_v4",
                       "mimo_v2_flash", "openai_privacy_filter"}) ||
      model.is_true("add_swa_attention_sink_bias") || model.is_true("add_full_attention_sink_bias"))
    c.sinks = Sinks::kNormal;
}

void count_sinks(AttentionProblem& p, Index times) {
  for (float& sink : p.sinks) sink += std::log(static_cast<float>(times));
}

class SinksFeature : public Feature {
 public:
  SinksFeature()
      : Feature({"sinks",
                 Kind::kWeights,
                 ATTNCHECK_SINKS,
                 {{.name = "sinks",
                   .declares = ATTNCHECK_SINKS,
                   .fields = {"sinks"},
                   .synonyms = {"s_aux", "learnable_sink", "attn_sink"},
                   .in_transformers = {"s_aux", "sinks"},
                   .is_always_learnt = true}},
                 {FieldBuilder("sinks", &Case::sinks, {"none", "normal", "extreme"}).attention(),
                  FieldBuilder("sink_in_lse", &Case::sink_in_lse).attention(has_sinks)},
                 {OperandBuilder("sinks", kForEachHead, offsetof(attncheck_attention, sinks),
                                 &AttentionProblem::sinks, DType::kFp32)
                      .when(has_sinks)},
                 {{"sink_in_lse", &AttentionProblem::sink_in_lse, &attncheck_attention::sink_in_lse}}}) {}

  bool is_used(const Case& c) const override { return has_sinks(c); }

  const char* undeclared_field(const OpDeclaration& d, const Case& c) const override {
    return !d.has(bits)                                         ? "sinks"
           : c.sink_in_lse == d.has(ATTNCHECK_SINK_OUTSIDE_LSE) ? "sink_in_lse"
                                                                : nullptr;
  }

  void take_conventions(const OpDeclaration& d, Case& c) const override {
    if (has_sinks(c)) c.sink_in_lse = !d.has(ATTNCHECK_SINK_OUTSIDE_LSE);
  }

  std::vector<FeatureConvention> conventions() const override {
    return {{"sink_in_lse", ATTNCHECK_SINK_OUTSIDE_LSE}};
  }

  // Many keys would outweigh the sink.
  std::vector<TellingCases> telling_cases() const override {
    return {{"sink_in_lse", {"return_lse=true", "sinks=normal"}, true},
            {"sink_in_lse", {"return_lse=true", "sinks=extreme"}, true}};
  }

  std::optional<ModelOption> model_option() const override { return ModelOption{read_sinks, "sinks"}; }

  void draw(Dice& dice, const OpDeclaration& d, Index chance, Case& c) const override {
    if (dice.percent(chance)) c.sinks = dice.percent(85) ? Sinks::kNormal : Sinks::kExtreme;
    c.sink_in_lse = !d.has(ATTNCHECK_SINK_OUTSIDE_LSE);
  }

  void build(const Case& c, AttentionProblem& p) const override {
    for (Index h = 0; h < c.heads; ++h) p.sinks.push_back(draw_sink(c, h));
    p.sink_in_lse = c.sink_in_lse;
  }

  void vary(Priming priming, Case& c) const override { toggle_side_tensor(priming, c.sinks, Sinks::kNormal); }

  Statement unusual_input(const Case& c) const override {
    return c.sinks == Sinks::kExtreme ? "unusual-far-sinks"_id : Statement();
  }

  Mistakes mistakes(const Case& c) const override {
    return {{c.sink_in_lse ? with_remedy("sink-outside-lse"_id, "sink_in_lse=False")
                           : with_remedy("sink-in-lse"_id, "sink_in_lse=True"),
             [](AttentionProblem& p) { p.sink_in_lse = !p.sink_in_lse; }},
            {"sink-for-each-rank"_id, [](AttentionProblem& p) { count_sinks(p, p.mesh); }, c.mesh > 1}};
  }

  FeatureArithmetic arithmetic() const override {
    return {
        {{"sink", [](const AttentionProblem& p, const Shape& at) -> double { return p.sinks[at[1]]; }}},
        {{Juncture::kStart, "row_max = sink; row_sum = 1;"},
         {Juncture::kRowSum, "row_sum = row_sum + exp(sink - row_max);"},
         {Juncture::kOwnGradient, "p_sink = exp(sink - lse); dsinks = dsinks - sum(p_sink * row_delta);"}}};
  }

  std::vector<CountedMistake> counted_mistakes() const override {
    return {{"sink-counted"_id, 2, 34, count_sinks}};
  }

  std::vector<BackwardMistake> backward_mistakes() const override {
    return {{"backward-lse-without-sink"_id, [](const AttentionProblem& p, Index h, Recomputed& r) {
               if (!p.sinks.empty()) r.lse += std::log1p(-std::exp(p.sinks[h] - r.lse));
             }}};
  }

  std::vector<RangeMistake> range_mistakes() const override {
    const auto is_far_above = [](const AttentionProblem& p, const RowScores& row) {
      return !p.sinks.empty() && p.sinks[row.h] - row.top > 75;
    };
    return {{"sink-overflows"_id, is_far_above, level_scores, true}};
  }

  // Keys with score 0 and value 0 add their number to the denominator.
  Mistakes imitations(const Case& c) const override {
    std::map<Index, Statement> origins{{1, {}}};
    for (Index tile = 4; tile <= 512; tile *= 2)
      origins[round_up(c.kv_len, tile) - c.kv_len] = "from-padding"_id;
    Mistakes list;
    for (const auto& [count, origin] : origins) {
      const auto add_keys = [keys = static_cast<float>(count)](AttentionProblem& p) {
        p.sinks.assign(static_cast<size_t>(p.q.heads()), std::log(keys));
      };
      list.push_back({{"phantom-keys"_id, count, origin}, add_keys, count > 0});
    }
    return list;
  }

  void make_neutral(AttentionProblem& p) const override { std::ranges::fill(p.sinks, -1e4F); }
};

class SinkGradientFeature : public Feature {
 public:
  SinkGradientFeature()
      : Feature({"dsinks",
                 Kind::kGradient,
                 ATTNCHECK_D_SINKS,
                 {},
                 {FieldBuilder("dsinks", &Case::dsinks).attention([](const Case& c) {
                   return c.backward && has_sinks(c);
                 })},
                 {OperandBuilder(kDsinksIndex, offsetof(attncheck_attention, d_sinks), DType::kFp32)
                      .when([](const Case& c) { return c.dsinks; })
                      .wanted_by(&AttentionProblem::wants_dsinks)},
                 {},
                 {},
                 "sinks"}) {}

  bool is_used(const Case& c) const override { return c.dsinks; }
  bool is_declared(const OpDeclaration& d) const override { return d.has(bits) && d.has(ATTNCHECK_SINKS); }

  void draw(Dice& dice, const OpDeclaration& /*declared*/, Index /*chance*/, Case& c) const override {
    c.dsinks = c.backward && has_sinks(c) && dice.percent(75);
    // It adds up every query of a head, so in a large case its terms must be few, or must not cancel.
    constexpr Index kFewPairs = 512;
    if (!c.dsinks || c.batch * c.q_len <= kFewPairs / c.kv_len) return;
    const bool adds_up = c.kv_len > 2048 || dice.percent(50);
    if (adds_up) c.values = Values::kOffset;
    c.do_values = adds_up ? DoValues::kConstant : DoValues::kOneHot;
  }

  void build(const Case& /*c*/, AttentionProblem& p) const override { p.wants_dsinks = true; }

  void vary(Priming priming, Case& c) const override {
    if (priming == Priming::kResults) c.dsinks = !c.dsinks;
  }

  Mistakes mistakes(const Case& /*c*/) const override { return {}; }
};

}  // namespace

const Feature& sinks_feature() {
  static const SinksFeature feature;
  return feature;
}

const Feature& sink_gradient_feature() {
  static const SinkGradientFeature feature;
  return feature;
}

}  // namespace attncheck
