// Each batch row has its own number of queries.
#include "fuzz/case/draws.hpp"
#include "fuzz/case/features/lengths.hpp"
#include "fuzz/case/features/serving.hpp"

namespace attncheck {
namespace {

constexpr Stream kQueryCountStream{32};

bool has_q_lens(const Case& c) { return c.q_lens != QLens::kNone; }

// Decodes, drafts and prefills.
Index mixed_count(const Draw& draw, Index most) {
  const std::array<Index, 5> counts{1, 1, 2 + draw[1].below(7), 1 + draw[1].below(most), most};
  return counts[draw[0].below(std::ssize(counts))];
}

// If the case has no more queries than keys, no sequence has.
std::vector<Index> draw_q_lens(const Case& c) {
  std::vector<Index> lengths = kv_lengths(c);
  const Draw draws(c.seed, kQueryCountStream);
  const Index longest = std::ranges::max_element(lengths) - lengths.begin();
  const Index empty = draws[-1].below(c.batch);
  for (Index b = 0; b < c.batch; ++b) {
    const Index most =
        c.q_len <= c.kv_len || c.q_lens == QLens::kSame ? std::min(c.q_len, lengths[b]) : c.q_len;
    const Index any = 1 + draws[b].below(std::max<Index>(1, most));
    Index count = most;
    if (c.q_lens == QLens::kShort) count = std::max<Index>(1, most - 1 - b % 3);
    if (c.q_lens == QLens::kRandom) count = any;
    if (c.q_lens == QLens::kMixed && b != longest) count = mixed_count(draws[b], std::max<Index>(1, most));
    if (c.q_lens == QLens::kZero) count = b == empty || (c.batch > 2 && draws[b][2].one_in(4)) ? 0 : any;
    lengths[b] = c.q_lens == QLens::kFull ? c.q_len : std::min(count, most);
  }
  return lengths;
}

void name_nearest_q_recipe(Case& c) {
  const auto [least, most] = std::ranges::minmax(c.listed_q_lens);
  c.q_lens = least == 0 ? QLens::kZero : least == c.q_len ? QLens::kFull : QLens::kRandom;
}

class QLensFeature : public StorageFeature {
 public:
  QLensFeature()
      : StorageFeature(
            {"q_lens",
             Kind::kStorage,
             ATTNCHECK_Q_LENS,
             {{"q_lens", ATTNCHECK_Q_LENS, {"q_lens"}, {"seqused_q", "query_lens"}}},
             {FieldBuilder("q_lens", &Case::q_lens,
                           {"none", "full", "same", "short", "random", "mixed", "zero"})
                  .attention()
                  .or_listed(
                      Field::List{&Case::listed_q_lens, &Case::q_len, draw_q_lens, name_nearest_q_recipe})},
             {OperandBuilder("q_lens", {Dim::kNone, Dim::kNone, Dim::kNone, Dim::kBatch},
                             offsetof(attncheck_attention, q_lens), &AttentionProblem::q_lens, DType::kInt32)
                  .when(has_q_lens)},
             {}}) {}

  bool is_used(const Case& c) const override { return has_q_lens(c); }
  bool is_declared(const OpDeclaration& d) const override {
    return d.has(bits) || in_set(d.q_storages, Storage::kPacked);
  }

  const char* undeclared_field(const OpDeclaration& d, const Case& c) const override {
    return d.has(bits) || c.q_storage == Storage::kPacked ? nullptr : "q_lens";
  }

  void draw(Dice& dice, const OpDeclaration& d, Index chance, Case& c) const override {
    const bool is_packed = c.q_storage == Storage::kPacked;
    if ((is_packed || d.has(bits)) && dice.percent(is_packed ? 90 : chance)) {
      c.q_lens = dice.weighted<QLens>({{1, QLens::kFull},
                                       {c.q_len == c.kv_len ? 8 : 1, QLens::kSame},
                                       {1, QLens::kShort},
                                       {5, QLens::kRandom},
                                       {8, QLens::kMixed},
                                       {c.batch > 1 ? 4 : 1, QLens::kZero}});
    }
    if (!d.has(ATTNCHECK_CROSS) && has_both_lengths(c)) c.q_lens = QLens::kSame;
  }

  void build(const Case& c, AttentionProblem& p) const override {
    const std::vector<Index> lengths = q_lengths(c);
    p.q_lens.assign(lengths.begin(), lengths.end());
  }

  void adjust_values(const Case& /*c*/, AttentionProblem& p) const override {
    for (Tensor<float>* incoming : {&p.d_out, &p.d_lse}) {
      parallel_rows(incoming->shape(), [&](Index b, Index h, Index i) {
        if (i >= p.q_len(b)) std::fill_n(incoming->row(b, h, i), incoming->columns(), 0.0F);
      });
    }
  }
};

}  // namespace

std::vector<Index> q_lengths(const Case& c) {
  if (!has_q_lens(c)) return fitted({c.q_len}, c.batch, c.q_len);
  return c.listed_q_lens.empty() ? draw_q_lens(c) : fitted(c.listed_q_lens, c.batch, c.q_len);
}

const Feature& q_lens_feature() {
  static const QLensFeature feature;
  return feature;
}

}  // namespace attncheck
