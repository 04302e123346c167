// Each score falls by its head's slope times the distance from query to key.
#include "fuzz/case/draws.hpp"
#include "fuzz/case/feature.hpp"
#include "fuzz/case/features/common.hpp"
#include "reference/masks.hpp"

namespace attncheck {
namespace {

constexpr Stream kSlopeStream{10};

bool has_alibi(const Case& c) { return c.alibi != Alibi::kNone; }

float draw_slope(const Case& c, Index h) {
  if (c.alibi == Alibi::kStandard) {
    return static_cast<float>(
        portable_exp2(-8.0 * static_cast<double>(h + 1) / static_cast<double>(c.heads)));
  }
  return 0.25F * Draw(c.seed, kSlopeStream)[h].normal();
}

void read_alibi(const ModelKeys& model, Case& c) {
  if (model.is_true("alibi") || model.is_one_of({"bloom"})) c.alibi = Alibi::kStandard;
}

// Of the signed distance from key j to a query.
using SlopeFactor = double (*)(const AttentionProblem&, float distance, Index j);

// In place of ALiBi, each score gets its head's slope times that factor.
void add_slopes_times(SlopeFactor factor, AttentionProblem& p) {
  if (p.alibi_slopes.empty()) return;
  add_to_scores(p, [&](Index b, Index h, Index i, Index j) {
    return p.alibi_slopes[h] * factor(p, static_cast<float>(query_position(p, b, i) - j), j);
  });
  p.alibi_slopes.clear();
}

class AlibiFeature : public Feature {
 public:
  AlibiFeature()
      : Feature({"alibi",
                 Kind::kWeights,
                 ATTNCHECK_ALIBI,
                 {{"alibi_slopes", ATTNCHECK_ALIBI, {"alibi"}, {"alibi"}}},
                 {FieldBuilder("alibi", &Case::alibi, {"none", "standard", "random"}).attention()},
                 {OperandBuilder("alibi_slopes", kForEachHead, offsetof(attncheck_attention, alibi_slopes),
                                 &AttentionProblem::alibi_slopes, DType::kFp32)
                      .when(has_alibi)},
                 {}}) {}

  bool is_used(const Case& c) const override { return has_alibi(c); }

  void draw(Dice& dice, const OpDeclaration& /*declared*/, Index chance, Case& c) const override {
    if (dice.percent(chance)) c.alibi = dice.enum_between(Alibi::kStandard, Alibi::kRandom);
  }

  void build(const Case& c, AttentionProblem& p) const override {
    for (Index h = 0; h < c.heads; ++h) p.alibi_slopes.push_back(draw_slope(c, h));
  }

  void vary(Priming priming, Case& c) const override { toggle_side_tensor(priming, c.alibi, Alibi::kRandom); }

  Mistakes mistakes(const Case& c) const override {
    using Problem = const AttentionProblem&;
    const auto adds = [](SlopeFactor factor) { return std::bind_front(add_slopes_times, factor); };
    return {
        {"alibi-signed"_id, adds([](Problem, float distance, Index) -> double { return -distance; })},
        {.what = "alibi-added"_id,
         .change = adds([](Problem, float distance, Index) -> double { return std::abs(distance); }),
         .replaces = "negated"_id},
        {{"rounded"_id, "alibi-distance"}, adds([](Problem p, float distance, Index) -> double {
           return -std::abs(round_to(p.dtype, distance));
         })},
        {"alibi-from-first-key"_id, adds([](Problem, float, Index j) { return static_cast<double>(j); }),
         c.causal},
        {"alibi-from-last-key"_id,
         adds([](Problem p, float, Index j) { return static_cast<double>(j + 1 - p.k.rows()); }), c.causal}};
  }

  FeatureArithmetic arithmetic() const override {
    using Problem = const AttentionProblem&;
    return {
        {{"alibi_slope", [](Problem p, const Shape& at) -> double { return p.alibi_slopes[at[1]]; }},
         {"position",
          [](Problem p, const Shape& at) { return static_cast<double>(query_position(p, at[0], at[2])); }},
         {"i", [](Problem, const Shape& at) { return static_cast<double>(at[2]); }},
         {"j", [](Problem, const Shape& at) { return static_cast<double>(at[3]); }}},
        {{Juncture::kScore, "score = score - alibi_slope * abs(position - j);"}}};
  }

  void turn_into_bias(AttentionProblem& p) const override {
    add_slopes_times(
        [](const AttentionProblem&, float distance, Index) -> double { return -std::abs(distance); }, p);
  }

  std::vector<TellingCases> telling_cases() const override {
    return {{"causal_align", {"alibi!=none", "q_len!=kv_len"}}};
  }

  std::optional<ModelOption> model_option() const override {
    return ModelOption{
        .read = read_alibi, .needed_as = "ALiBi", .stand_ins = ATTNCHECK_BIAS, .replaces_rope = true};
  }
};

}  // namespace

const Feature& alibi_feature() {
  static const AlibiFeature feature;
  return feature;
}

}  // namespace attncheck
