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

// In place of ALiBi, each score gets its head's slope times this term of query i and key j.
Mistake adds(StatementId id,
             const std::function<double(const AttentionProblem&, Index b, Index i, Index j)>& term,
             bool applies = true) {
  const auto change = [=](AttentionProblem& p) {
    add_to_scores(p,
                  [&](Index b, Index h, Index i, Index j) { return p.alibi_slopes[h] * term(p, b, i, j); });
    p.alibi_slopes.clear();
  };
  return {id, change, applies};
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
    const auto distance = [](Problem p, Index b, Index i, Index j) {
      return static_cast<float>(query_position(p, b, i) - j);
    };
    return {
        adds("alibi-signed"_id, [=](Problem p, Index b, Index i, Index j) { return -distance(p, b, i, j); }),
        adds("alibi-added"_id,
             [=](Problem p, Index b, Index i, Index j) { return std::abs(distance(p, b, i, j)); }),
        adds("alibi-distance-rounded"_id,
             [=](Problem p, Index b, Index i, Index j) {
               return -std::abs(round_to(p.dtype, distance(p, b, i, j)));
             }),
        adds(
            "alibi-from-first-key"_id, [](Problem, Index, Index, Index j) { return j; }, c.causal),
        adds(
            "alibi-from-last-key"_id, [](Problem p, Index, Index, Index j) { return j + 1 - p.k.rows(); },
            c.causal)};
  }
};

}  // namespace

const Feature& alibi_feature() {
  static const AlibiFeature feature;
  return feature;
}

}  // namespace attncheck
