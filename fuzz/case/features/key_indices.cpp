// Each query has a list of the slots that it sees, as in sparse MLA. To the reference, that is a mask.
#include "fuzz/case/draws.hpp"
#include "fuzz/case/features/lengths.hpp"
#include "fuzz/case/features/serving.hpp"

namespace attncheck {
namespace {

constexpr Stream kIndexStream{34};

class KeyIndicesFeature : public StorageFeature {
 public:
  KeyIndicesFeature()
      : StorageFeature({"key_indices",
                        Kind::kStorage,
                        ATTNCHECK_KEY_INDICES,
                        {{"key_indices", ATTNCHECK_KEY_INDICES, {"key_indices", "top_k"}, {"topk_indices"}}},
                        {FieldBuilder("key_indices", &Case::key_indices).attention([](const Case& c) {
                          return c.is_paged();
                        })},
                        {index_table("key_indices", offsetof(attncheck_attention, key_indices))},
                        {},
                        {},
                        {},
                        {"causal", "prefix", "window_left", "window_right", "alibi", "segments", "mask",
                         "bias", "new_keys"}}) {}

  bool is_used(const Case& c) const override { return c.key_indices; }

  const char* contradiction(const Case& c) const override {
    return c.key_indices && c.batch * c.q_len > kMaxTensorElements / std::max(c.kv_len, c.top_k)
               ? "the index lists would have more than 2^31 elements"
               : nullptr;
  }

  void draw(Dice& dice, const OpDeclaration& /*declared*/, Index chance, Case& c) const override {
    c.key_indices = c.is_paged() && (c.key_indices || dice.percent(chance / 3));
    if (c.key_indices)
      c.top_k = dice.percent(50) ? dice.one_of<Index>({16, 32, 64, 128, 256}) : dice.log_between(1, 300);
  }

  // Most lists are full, some are short, and in some cases a few are empty.
  void build(const Case& c, AttentionProblem& p) const override {
    const std::vector<Index> lengths = kv_lengths(c);
    const Draw draws(c.seed, kIndexStream);
    const Index fewest = draws[-1].one_in(6) ? 0 : 1;
    p.mask = Tensor<uint8_t>({c.batch, 1, c.q_len, c.kv_len});
    parallel_rows(p.mask.shape(), [&](Index b, Index h, Index i) {
      const Draw draw = draws[b][i];
      const Index count =
          draw.one_in(3) ? std::max(fewest, draw[-1].below(c.top_k + 1) - c.top_k / 4) : c.top_k;
      // Floyd's sample.
      uint8_t* const row = p.mask.row(b, h, i);
      for (Index n = std::max<Index>(0, lengths[b] - count); n < lengths[b]; ++n) {
        const Index key = draw[n].below(n + 1);
        row[row[key] != 0 ? n : key] = 1;
      }
    });
  }
};

}  // namespace

const Feature& key_indices_feature() {
  static const KeyIndicesFeature feature;
  return feature;
}

}  // namespace attncheck
