// How a case's sequences are held, and what else only a server's kernel takes.
#include <numeric>
#include <ranges>

#include "fuzz/case/features/serving.hpp"
#include "fuzz/generate/draw_fields.hpp"

namespace attncheck {
namespace {

bool serves(const OpDeclaration& d) {
  return in_set(d.causal_aligns, CausalAlign::kPerSequence) ||
         std::ranges::any_of(features(), [&](const Feature* feature) {
           return feature->kind == Feature::Kind::kStorage && feature->is_declared(d);
         });
}

Storage draw_storage(Dice& dice, uint32_t declared, std::array<Index, 3> weights) {
  for (size_t n = 0; n < weights.size(); ++n) weights[n] *= declared >> n & 1;
  if (std::ranges::max(weights) == 0) return dice.member_of<Storage>(declared);
  return dice.weighted<Storage>(
      {{weights[0], Storage::kDense}, {weights[1], Storage::kPacked}, {weights[2], Storage::kPaged}});
}

void draw_storages(Dice& dice, const OpDeclaration& d, Case& c) {
  const Index served = dice.percent(c.mesh > 1 ? 12 : 28) ? 1 : 0;
  const Index paged = c.backward || c.mesh > 1 ? 0 : 12;
  c.kv_storage = draw_storage(dice, d.kv_storages, {1, 4 * served, paged * served});
  c.q_storage = draw_storage(dice, d.q_storages, {1, served * (c.is_paged() ? 2 : 6), 0});
}

// It takes several for one to be given another's length.
void draw_more_sequences(Dice& dice, Case& c) {
  if (c.batch == 1 && c.heads * std::max(c.q_len, c.kv_len) < 1 << 14 && dice.percent(65))
    c.batch = dice.between(2, 6);
}

void draw_sequences(Dice& dice, const OpDeclaration& d, bool may_grow, Case& c) {
  if (may_grow) draw_more_sequences(dice, c);
  const bool has_lengths = c.kv_storage != Storage::kDense || d.has(ATTNCHECK_KV_LENS);
  if (has_lengths && dice.percent(c.batch > 1 ? 90 : 30)) {
    c.kv_lens = dice.weighted<KvLens>({{1, KvLens::kShort},
                                       {2, KvLens::kRandom},
                                       {2, KvLens::kZero},
                                       {9, KvLens::kUneven},
                                       {5, KvLens::kEdges}});
  }
}

// A draft's few queries whose own keys lie on both sides of the end of a tile, a split or a page.
void draw_straddling_draft(Dice& dice, const OpDeclaration& d, Case& c) {
  const Index queries = dice.between(2, 8), tile = Index{16} << dice.between(0, 4);
  const Index keys = round_up(c.kv_len, tile) + dice.between(1, queries - 1);
  const bool by_sequence = in_set(d.causal_aligns, CausalAlign::kPerSequence);
  if (!d.has(ATTNCHECK_CAUSAL) || !d.has(ATTNCHECK_CROSS) ||
      !(by_sequence || in_set(d.causal_aligns, CausalAlign::kBottomRight)) ||
      !d.q_lengths.contains(queries) || !d.kv_lengths.contains(keys))
    return;
  c.q_len = queries;
  c.kv_len = keys;
  c.causal = true;
  c.causal_align = by_sequence ? CausalAlign::kPerSequence : CausalAlign::kBottomRight;
}

// The lengths of a batch that mixes decodes, first prefills and later chunks. The most queries and the most
// keys are in different sequences.
void draw_mixed_lengths(Dice& dice, Case& c) {
  c.listed_q_lens = {c.q_len, dice.between(1, c.q_len / 2)};
  c.listed_kv_lens = {c.q_len + (dice.percent(50) ? 0 : dice.between(1, 63)), c.kv_len};
  while (std::ssize(c.listed_q_lens) < c.batch) {
    const Index queries = dice.percent(35) ? 1 : dice.between(2, c.q_len);
    c.listed_q_lens.push_back(queries);
    c.listed_kv_lens.push_back(dice.between(queries, c.kv_len));
  }
  for (Index b = 1; b < c.batch; ++b) {
    const Index other = dice.between(0, b);
    std::swap(c.listed_q_lens[b], c.listed_q_lens[other]);
    std::swap(c.listed_kv_lens[b], c.listed_kv_lens[other]);
  }
  c.q_lens = QLens::kRandom;
  c.kv_lens = KvLens::kRandom;
}

// Such a batch over several tiles, with each sequence aligned by itself. Fields that are drawn one by one
// seldom meet in it.
void draw_mixed_batch(Dice& dice, const Scope& scope, Case& c) {
  const OpDeclaration& d = scope.declaration.attention;
  Case mixed = c;
  mixed.batch = dice.between(2, 5);
  mixed.kv_heads = std::min<Index>(c.kv_heads, dice.between(1, 2));
  mixed.heads = mixed.kv_heads * std::min<Index>(c.heads / c.kv_heads, 3);
  if (c.head_dim == c.v_head_dim)
    mixed.head_dim = mixed.v_head_dim = dice.nearby(d.head_dims, std::min<Index>(c.head_dim, 16));
  mixed.q_len = dice.between(70, 160);
  mixed.kv_len = mixed.q_len + dice.between(70, 200);
  draw_mixed_lengths(dice, mixed);
  for (const Feature* feature : features()) {
    if (feature->kind == Feature::Kind::kVisibility && feature->name != "kv_lens") feature->turn_off(mixed);
    if (feature->kind == Feature::Kind::kWeights && feature->is_declared(d))
      feature->draw(dice, d, 25, mixed);
  }
  mixed.causal_align = in_set(d.causal_aligns, CausalAlign::kPerSequence) ? CausalAlign::kPerSequence
                                                                          : CausalAlign::kBottomRight;
  mixed.causal = d.has(ATTNCHECK_CAUSAL) && dice.percent(80);
  if (d.has(ATTNCHECK_WINDOW) && dice.percent(45)) mixed.window_left = dice.log_between(1, 100);
  if (c.mesh == 1 && undeclared_field(scope.declaration, canonical(mixed)) == nullptr) c = mixed;
}

// Of two features that cannot meet, the one that came last stays.
void make_room(Case& c) {
  for (const Feature* feature : features() | std::views::reverse) {
    if (!feature->is_used(c)) continue;
    for (const std::string_view name : feature->excludes) {
      const Field& field = field_named(name);
      field.assign(c, field.fallback(c));
    }
  }
  c = canonical(c);
  for (View Case::*view : kViewMembers) {
    if (!suits_storage(c, view)) c.*view = View::kDense;
  }
}

}  // namespace

Case draw_serving(const Scope& scope, Case c, int attempt, bool may_grow) {
  const OpDeclaration& d = scope.declaration.attention;
  if (c.op != Op::kAttention) return c;
  // With dice of its own, it changes no other draw.
  const auto dice_for = [seed = static_cast<uint64_t>(c.seed), attempt](uint64_t stream) {
    return dice_of(rc::Random({seed, static_cast<uint64_t>(attempt), stream, 1}));
  };
  if (Dice own = dice_for(2); may_grow && c.kv_lens != KvLens::kNone) {
    draw_more_sequences(own, c);
    c = draw_selected(own, scope, c, attempt);
  }
  if (!serves(d)) return c;
  Dice dice = dice_for(0);
  draw_storages(dice, d, c);
  c = draw_selected(dice, scope, c, attempt);

  // A kernel that takes one kind of storage is there for what goes with it.
  const bool is_served = !c.is_dense() || dice.percent(std::has_single_bit(d.kv_storages) ? 50 : 5);
  if (Dice own = dice_for(1); is_served && may_grow && c.kv_len <= 1024 && own.percent(8))
    draw_straddling_draft(own, d, c);
  // A decode has a path of its own, which must apply every option too.
  if (Dice own = dice_for(4); is_served && may_grow && !c.backward && d.has(ATTNCHECK_CROSS) &&
                              d.q_lengths.contains(1) && own.percent(15))
    c.q_len = 1;
  if (is_served) draw_sequences(dice, d, may_grow, c);
  if (Dice own = dice_for(3); is_served && may_grow && c.kv_len <= 1024 && own.percent(15))
    draw_mixed_batch(own, scope, c);
  c.static_shapes = dice.percent(8);
  if (dice.percent(35)) c.max_slack = dice.log_between(1, 2000);
  c.unused_keys = dice.weighted<MaskedKeys>({{2, MaskedKeys::kPlain},
                                             {2, MaskedKeys::kLarge},
                                             {d.has(ATTNCHECK_ANY_UNUSED_KEYS) ? 3 : 0, MaskedKeys::kNan}});
  for (const Feature* feature : features()) {
    if (feature->kind != Feature::Kind::kStorage || !feature->is_declared(d)) continue;
    Dice own = dice_for(std::accumulate(feature->name.begin(), feature->name.end(), uint64_t{0},
                                        [](uint64_t sum, char letter) { return 131 * sum + letter; }));
    feature->draw(own, d, is_served ? 35 : 0, c);
  }
  c = draw_selected(dice, scope, c, attempt);
  make_room(c);
  return c;
}

}  // namespace attncheck
