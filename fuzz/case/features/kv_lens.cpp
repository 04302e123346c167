// Each batch row has its own number of keys.
#include "fuzz/case/draws.hpp"
#include "fuzz/case/feature.hpp"
#include "fuzz/case/features/common.hpp"

namespace attncheck {
namespace {

constexpr Stream kLengthStream{9};

bool has_kv_lens(const Case& c) { return c.kv_lens != KvLens::kNone; }

Index draw_kv_len(const Case& c, Index b) {
  const Draw draw = Draw(c.seed, kLengthStream)[b];
  const Index any = 1 + static_cast<Index>(draw.uniform() * static_cast<double>(c.kv_len));
  switch (c.kv_lens) {
    case KvLens::kShort: return std::max<Index>(1, c.kv_len - 1 - b % 3);
    case KvLens::kRandom: return any;
    case KvLens::kZero: return b == c.batch - 1 ? 0 : any;
    default: return c.kv_len;
  }
}

std::vector<Index> draw_kv_lens(const Case& c) {
  std::vector<Index> lengths(static_cast<size_t>(c.batch));
  for (Index b = 0; b < c.batch; ++b) lengths[b] = draw_kv_len(c, b);
  return lengths;
}

void name_nearest_recipe(Case& c) {
  const auto [least, most] = std::ranges::minmax(c.listed_kv_lens);
  c.kv_lens = least == 0                                 ? KvLens::kZero
              : least == c.kv_len                        ? KvLens::kFull
              : least >= c.kv_len - 3 && most < c.kv_len ? KvLens::kShort
                                                         : KvLens::kRandom;
}

class KvLensFeature : public Feature {
 public:
  KvLensFeature()
      : Feature({"kv_lens",
                 Kind::kVisibility,
                 ATTNCHECK_KV_LENS,
                 {{"kv_lens", ATTNCHECK_KV_LENS, {"kv_lens"}}},
                 {FieldBuilder("kv_lens", &Case::kv_lens, {"none", "full", "short", "random", "zero"})
                      .attention()
                      .or_listed({&Case::listed_kv_lens, &Case::kv_len, draw_kv_lens, name_nearest_recipe})},
                 {OperandBuilder("kv_lens", {Dim::kNone, Dim::kNone, Dim::kNone, Dim::kBatch},
                                 offsetof(attncheck_attention, kv_lens), &AttentionProblem::kv_lens,
                                 DType::kInt32)
                      .when(has_kv_lens)},
                 {}}) {}

  bool is_used(const Case& c) const override { return has_kv_lens(c); }

  void draw(Dice& dice, const OpDeclaration& /*declared*/, Index chance, Case& c) const override {
    if (!dice.percent(chance)) return;
    c.kv_lens = dice.weighted<KvLens>(
        {{1, KvLens::kFull}, {2, KvLens::kShort}, {5, KvLens::kRandom}, {2, KvLens::kZero}});
  }

  void build(const Case& c, AttentionProblem& p) const override {
    const std::vector<Index> lengths =
        c.listed_kv_lens.empty() ? draw_kv_lens(c) : canonical(c).listed_kv_lens;
    p.kv_lens.assign(lengths.begin(), lengths.end());
  }

  void vary(Priming priming, Case& c) const override {
    toggle_side_tensor(priming, c.kv_lens, KvLens::kRandom);
  }

  Mistakes mistakes(const Case& /*c*/) const override {
    return {{"zero-length-is-all"_id, [](AttentionProblem& p) {
               std::ranges::replace(p.kv_lens, 0, static_cast<int32_t>(p.k.rows()));
             }}};
  }
};

}  // namespace

const Feature& kv_lens_feature() {
  static const KvLensFeature feature;
  return feature;
}

}  // namespace attncheck
