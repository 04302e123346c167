// Each batch row has its own number of keys.
#include <fmt/format.h>

#include "fuzz/case/draws.hpp"
#include "fuzz/case/feature.hpp"
#include "fuzz/case/features/common.hpp"
#include "fuzz/case/features/lengths.hpp"

namespace attncheck {
namespace {

constexpr Stream kLengthStream{9};

bool has_kv_lens(const Case& c) { return c.kv_lens != KvLens::kNone; }

// As in a server's batch: no sequence has fewer keys than queries, and one has them all.
Index draw_served_len(const Case& c, Index b, const Draw& draw) {
  if (c.batch > 1 && b == Draw(c.seed, kLengthStream)[-1].below(c.batch)) return c.kv_len;
  const Index least = c.q_lens == QLens::kNone && c.q_len <= c.kv_len ? c.q_len : 1;
  const Index any = 1 + draw[0].below(c.kv_len);
  const Index tile = Index{4} << draw[1].below(7);
  const Index length = c.kv_lens == KvLens::kEdges ? round_up(any, std::min(tile, any)) + draw[2].below(3) - 1
                       : draw[2].one_in(2)         ? any
                                                   : least + (any >> draw[3].below(8));
  return std::clamp(length, least, c.kv_len);
}

Index draw_kv_len(const Case& c, Index b) {
  const Draw draw = Draw(c.seed, kLengthStream)[b];
  const Index any = 1 + static_cast<Index>(draw.uniform() * static_cast<double>(c.kv_len));
  switch (c.kv_lens) {
    case KvLens::kShort: return std::max<Index>(1, c.kv_len - 1 - b % 3);
    case KvLens::kRandom: return any;
    case KvLens::kZero: return b == c.batch - 1 ? 0 : any;
    case KvLens::kUneven:
    case KvLens::kEdges: return draw_served_len(c, b, draw);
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

Mistake aligned_as(const char* alignment, void (*change)(AttentionProblem&), bool applies) {
  return {with_remedy({"other-alignment"_id, alignment}, fmt::format("causal_align=\"{}\"", alignment)),
          change, applies};
}

void align_to_longest(AttentionProblem& p) {
  Index queries = 0, keys = 0;
  for (Index b = 0; b < p.q.batch(); ++b) {
    queries = std::max(queries, p.q_len(b));
    keys = std::max(keys, p.kv_len(b));
  }
  p.per_sequence = false;
  p.q_offset = keys - queries;
}

class KvLensFeature : public Feature {
 public:
  KvLensFeature()
      : Feature(
            {"kv_lens",
             Kind::kVisibility,
             ATTNCHECK_KV_LENS,
             {{"kv_lens", ATTNCHECK_KV_LENS, {"kv_lens"}, {"cache_seqlens", "seqused_k", "context_lens"}}},
             {FieldBuilder("kv_lens", &Case::kv_lens,
                           {"none", "full", "short", "random", "zero", "uneven", "edges"})
                  .attention()
                  .or_listed(
                      Field::List{&Case::listed_kv_lens, &Case::kv_len, draw_kv_lens, name_nearest_recipe})},
             {OperandBuilder("kv_lens", {Dim::kNone, Dim::kNone, Dim::kNone, Dim::kBatch},
                             offsetof(attncheck_attention, kv_lens), &AttentionProblem::kv_lens,
                             DType::kInt32)
                  .when(has_kv_lens)},
             {}}) {}

  bool is_used(const Case& c) const override { return has_kv_lens(c); }

  // Packed and paged keys have lengths of their own.
  const char* undeclared_field(const OpDeclaration& d, const Case& c) const override {
    return d.has(bits) || c.kv_storage != Storage::kDense ? nullptr : "kv_lens";
  }

  void draw(Dice& dice, const OpDeclaration& /*declared*/, Index chance, Case& c) const override {
    if (!dice.percent(chance)) return;
    c.kv_lens = dice.weighted<KvLens>(
        {{1, KvLens::kFull}, {2, KvLens::kShort}, {5, KvLens::kRandom}, {2, KvLens::kZero}});
  }

  void build(const Case& c, AttentionProblem& p) const override {
    const std::vector<Index> lengths = kv_lengths(c);
    p.kv_lens.assign(lengths.begin(), lengths.end());
  }

  void vary(Priming priming, Case& c) const override {
    toggle_side_tensor(priming, c.kv_lens, KvLens::kRandom);
  }

  Mistakes mistakes(const Case& c) const override {
    const bool own_offsets = c.uses_positions() && c.is_per_sequence();
    return {
        {"zero-length-is-all"_id,
         [](AttentionProblem& p) { std::ranges::replace(p.kv_lens, 0, static_cast<int32_t>(p.k.rows())); }},
        aligned_as(
            "per-sequence",
            [](AttentionProblem& p) {
              p.per_sequence = true;
              p.q_offset = 0;
            },
            c.uses_positions() && !c.is_per_sequence()),
        aligned_as(
            "top-left", [](AttentionProblem& p) { p.per_sequence = false; }, own_offsets),
        aligned_as(
            "bottom-right",
            [](AttentionProblem& p) {
              p.per_sequence = false;
              p.q_offset = p.k.rows() - p.q.rows();
            },
            own_offsets && c.is_dense()),
        {"aligned-to-longest"_id, align_to_longest, own_offsets && !c.is_dense()}};
  }
};

}  // namespace

std::vector<Index> kv_lengths(const Case& c) {
  return has_kv_lens(c) && !c.listed_kv_lens.empty() ? fitted(c.listed_kv_lens, c.batch, c.kv_len)
                                                     : draw_kv_lens(c);
}

const Feature& kv_lens_feature() {
  static const KvLensFeature feature;
  return feature;
}

}  // namespace attncheck
