// A tensor says which keys each query sees.
#include "fuzz/case/feature.hpp"
#include "fuzz/case/features/common.hpp"
#include "fuzz/case/features/patterns.hpp"
#include "reference/shards.hpp"

namespace attncheck {
namespace {

constexpr Stream kMaskStream{5};

bool has_mask(const Case& c) { return c.mask != Mask::kNone; }

class MaskFeature : public Feature {
 public:
  MaskFeature()
      : Feature({"mask",
                 Kind::kVisibility,
                 ATTNCHECK_MASK,
                 {{"mask", ATTNCHECK_MASK, {"mask", "mask_axes"}, {"attn_mask"}}},
                 {pattern_field("mask", &Case::mask).attention(),
                  axes_field("mask_axes", &Case::mask_axes).attention(has_mask),
                  FieldBuilder("mask_view", &Case::mask_view).attention(has_mask)},
                 {OperandBuilder("mask", kForEachPair, offsetof(attncheck_attention, mask),
                                 &AttentionProblem::mask, DType::kBool)
                      .when(has_mask)
                      .shared_but_for(&Case::mask_axes)
                      .viewed(&Case::mask_view)},
                 {}}) {}

  bool is_used(const Case& c) const override { return has_mask(c); }

  void draw(Dice& dice, const OpDeclaration& /*declared*/, Index chance, Case& c) const override {
    if (!dice.percent(chance)) return;
    c.mask = draw_pattern(dice, c);
    c.mask_axes = dice.enum_between(Axes::kNone, Axes::kBoth);
  }

  void build(const Case& c, AttentionProblem& p) const override {
    p.mask = draw_mask(c, c.mask, c.mask_axes, kMaskStream);
    repeat_for_view(p.mask, c.mask_view);
  }

  void vary(Priming priming, Case& c) const override {
    if (has_few_pairs(c)) toggle_side_tensor(priming, c.mask, Mask::kRandom);
  }

  Mistakes mistakes(const Case& c) const override {
    const auto invert = [](AttentionProblem& p) {
      for (uint8_t& entry : p.mask.values()) entry ^= 1;
    };
    const auto take_first_ranks_rows = [this](AttentionProblem& p) {
      const ShardPlan plan(p.q.rows(), p.mesh, 1, p.shard_order);
      const std::vector<int32_t> first = plan.positions(0);
      reindex(operands[0], &p, 2, [&](Index i) { return std::max<Index>(0, first[plan.locate(i).slot]); });
    };
    return {{"mask-inverted"_id, invert}, {"mask-rows-of-first-rank"_id, take_first_ranks_rows, c.mesh > 1}};
  }
};

}  // namespace

const Feature& mask_feature() {
  static const MaskFeature feature;
  return feature;
}

}  // namespace attncheck
