#include <numeric>

#include "fuzz/generate/draw_fields.hpp"
#include "fuzz/generate/model_shapes.hpp"

namespace attncheck {
namespace {

Index draw_head_dim(Dice& dice) {
  const Index roll = dice.between(0, 99);
  if (roll < 42)
    return dice.weighted<Index>(
        {{2, 8}, {3, 16}, {4, 32}, {7, 64}, {6, 128}, {2, 256}, {1, 80}, {2, 96}, {1, 192}});
  if (roll < 68) return 8 * dice.between(1, dice.percent(60) ? 16 : 32);
  if (roll < 88) return dice.log_between(1, 140);
  if (roll < 95) return dice.one_of<Index>({16, 32, 64, 128, 256}) + dice.one_of<Index>({-2, -1, 1, 2, 4});
  return dice.percent(50) ? dice.between(257, kMaxHeadDim) : dice.one_of<Index>({320, 512, 576, kMaxHeadDim});
}

void draw_heads(Dice& dice, const OpDeclaration& d, Case& c) {
  c.batch = dice.weighted<Index>({{10, 1}, {6, 2}, {3, 3}, {1, dice.between(4, 9)}});
  c.heads = c.kv_heads = dice.weighted<Index>(
      {{6, 1}, {6, 2}, {3, 3}, {2, 4}, {2, dice.between(5, 16)}, {1, dice.between(17, 48)}});
  if (d.has(ATTNCHECK_GQA) && dice.percent(30)) {
    c.kv_heads = dice.weighted<Index>({{3, 1}, {4, 2}, {2, 3}, {1, 4}});
    c.heads = c.kv_heads * dice.weighted<Index>({{4, 2}, {2, 3}, {2, 4}, {2, dice.between(5, 16)}});
  }
}

// The sizes that models use, for which kernels have paths of their own.
void make_usual(Dice& dice, const OpDeclaration& d, Case& c) {
  const auto length = [&] { return dice.weighted<Index>({{3, 64}, {5, 128}, {1, 192}, {2, 256}, {1, 512}}); };
  const bool square = c.q_len == c.kv_len;
  c.kv_len = length();
  c.q_len = square || !d.has(ATTNCHECK_CROSS) ? c.kv_len : dice.percent(30) ? 1 : length();
  c.head_dim = c.v_head_dim = dice.weighted<Index>({{4, 64}, {5, 128}, {1, 256}});
}

void draw_v_head_dim(Dice& dice, const OpDeclaration& d, bool oversized, Case& c) {
  Index wanted = !oversized && dice.percent(13) ? draw_head_dim(dice) : c.head_dim;
  // Latent and differential attention have these pairs, and kernels have paths for just them.
  if (!oversized && dice.percent(3)) {
    const auto [qk, v] = dice.weighted<std::pair<Index, Index>>(
        {{4, {192, 128}}, {2, {576, 512}}, {1, {96, 64}}, {1, {128, 64}}, {1, {64, 128}}, {1, {128, 256}}});
    c.head_dim = dice.nearby(d.head_dims, qk);
    wanted = v;
  }
  c.v_head_dim = dice.nearby(d.v_head_dims, wanted);
  // Only a latent cache is this wide. All heads share it, so kernels have their path for it among the
  // grouped.
  if (c.v_head_dim >= 512 && c.head_dim > c.v_head_dim && d.has(ATTNCHECK_GQA) && dice.percent(60)) {
    c.kv_heads = 1;
    c.heads = std::max<Index>(c.heads, 2);
  }
}

// More heads than a GPU has processors, or than a tile has rows, on sequences short enough to afford them.
void make_many_headed(Dice& dice, const OpDeclaration& d, Case& c) {
  const Index group = dice.weighted<Index>(
      {{4, 1},
       {d.has(ATTNCHECK_GQA) ? 4 : 0, dice.log_between(3, 130)},
       {d.has(ATTNCHECK_GQA) ? 4 : 0, kLargeGroups[dice.between(0, std::ssize(kLargeGroups) - 1)]}});
  const Index kv_heads = ceil_div(dice.log_between(32, 1023), group);
  c.batch = dice.log_between(1, kv_heads);
  c.kv_heads = ceil_div(kv_heads, c.batch);
  c.heads = c.kv_heads * group;
  c.kv_len = dice.log_between(2, 31);
  c.q_len = d.has(ATTNCHECK_CROSS) ? dice.log_between(1, 7) : c.kv_len;
  c.head_dim = c.v_head_dim = 8;
}

// One axis past 2^15 or 2^16, where grids and 16-bit indices end. The others are small, to keep it cheap.
// `tokens` is a length that may be that axis beside q_len; without it, neither may.
void make_oversized(Dice& dice, const OpDeclaration& d, Index Case::*tokens, Case& c) {
  const Index oversized = dice.weighted<Index>({{1, 1 << 15}, {4, 1 << 16}}) + dice.between(0, 70);
  c.batch = c.heads = c.kv_heads = 1;
  c.q_len = dice.between(1, 2);
  c.kv_len = d.has(ATTNCHECK_CROSS) ? dice.between(1, 3) : c.q_len;
  c.head_dim = c.v_head_dim = 8;
  // Many heads cost the reference far more than a long sequence does, so they come less often.
  const Index lengths = tokens != nullptr ? 3 : 0;
  c.*dice.weighted<Index Case::*>(
         {{1, &Case::batch}, {1, &Case::heads}, {lengths, &Case::q_len}, {lengths, tokens}}) = oversized;
  c.kv_heads = c.heads;
}

void draw_usual_sizes(Dice& dice, const OpDeclaration& d, Case& c) {
  constexpr uint32_t kHalfTypes = ATTNCHECK_BF16 | ATTNCHECK_FP16;
  c.dtype = dice.member_of<DType>((d.dtypes & kHalfTypes) != 0 && dice.percent(45) ? d.dtypes & kHalfTypes
                                                                                   : d.dtypes);
  draw_heads(dice, d, c);
  c.q_len = c.kv_len = draw_length(dice);
  if (d.has(ATTNCHECK_CROSS) && dice.percent(45)) {
    const Index close = std::max<Index>(1, c.kv_len + dice.between(-3, 3));
    c.q_len = dice.weighted<Index>({{7, draw_length(dice)}, {1, 1}, {2, close}});
    // Longer queries than keys put some of them before the first key, or after the last.
    if (dice.percent(12)) c.kv_len = dice.log_between(1, std::min<Index>(c.q_len, 127));
  }
  c.head_dim = c.v_head_dim = draw_head_dim(dice);
}

}  // namespace

Index around_tile_multiple(Dice& dice, Index first, Index last) {
  const Index tile = dice.weighted<Index>({{2, 8},
                                           {4, 16},
                                           {4, 32},
                                           {6, 64},
                                           {6, 128},
                                           {2, 256},
                                           {1, 512},
                                           {1, 1024},
                                           {1, 48},
                                           {1, 80},
                                           {1, 96},
                                           {1, 176},
                                           {1, 192}});
  if (tile > last) return dice.between(first, last);
  const Index multiple = tile * dice.between(std::min(ceil_div(first, tile), last / tile), last / tile);
  return multiple + dice.weighted<Index>({{4, 0}, {4, 1}, {3, -1}, {1, 2}, {1, -2}, {1, tile / 2}});
}

Index draw_length(Dice& dice) {
  const auto [first, last] = dice.weighted<std::pair<Index, Index>>(
      {{14, {1, 8}}, {30, {9, 70}}, {38, {60, 512}}, {15, {513, 2048}}, {3, {2049, 8200}}});
  return first > 1 && dice.percent(60) ? around_tile_multiple(dice, first, last) : dice.between(first, last);
}

void move_to_declared_lengths(Dice& dice, const OpDeclaration& d, Case& c) {
  const bool square = c.q_len == c.kv_len;
  c.kv_len = round_up(dice.nearby(d.kv_lengths, c.kv_len), length_step(d, c));
  c.q_len = round_up(dice.nearby(d.q_lengths, square ? c.kv_len : c.q_len), length_step(d, c));
}

void draw_rope_shape(Dice& dice, const Declaration& declaration, Case& c) {
  const OpDeclaration& d = declaration.of(c.op);
  draw_usual_sizes(dice, d, c);
  if (dice.percent(25)) c.heads = dice.between(15, 50);
  if (dice.percent(10)) make_usual(dice, d, c);
  if (dice.percent(4)) make_many_headed(dice, d, c);
  if (dice.percent(6)) make_oversized(dice, d, &Case::q_len, c);
  c.head_dim = c.v_head_dim = dice.nearby(d.head_dims, round_up(c.head_dim, 2));
}

void draw_attention_shape(Dice& dice, const Declaration& declaration, Case& c) {
  const OpDeclaration& d = declaration.attention;
  draw_usual_sizes(dice, d, c);
  if (dice.percent(10)) make_usual(dice, d, c);
  if (dice.percent(4)) make_many_headed(dice, d, c);
  // Few queries against a long cache, as in decoding: cheap, and long sums show their roundings.
  if (d.has(ATTNCHECK_CROSS) && dice.percent(4)) {
    c.kv_len = around_tile_multiple(dice, 2049, 12000);
    c.q_len = dice.log_between(1, 16);
    c.head_dim = c.v_head_dim = dice.one_of<Index>({8, 16, 32, 64});
  }
  const bool oversized = dice.percent(d.has(ATTNCHECK_CROSS) ? 2 : 1);
  if (oversized) make_oversized(dice, d, d.has(ATTNCHECK_CROSS) ? &Case::kv_len : nullptr, c);

  c.head_dim = c.v_head_dim = dice.nearby(d.head_dims, c.head_dim);
  if (!d.v_head_dims.ranges.empty()) draw_v_head_dim(dice, d, oversized, c);
  const bool square = c.q_len == c.kv_len;
  c.kv_len = dice.nearby(d.kv_lengths, c.kv_len);
  c.q_len = dice.nearby(d.q_lengths, square ? c.kv_len : c.q_len);
  const Index ranks = dice.weighted<Index>(
      {{4, 2}, {2, 3}, {3, 4}, {2, 8}, {2, 16}, {4, dice.between(5, 16)}, {1, dice.between(17, 64)}});
  // A kernel that compiles gets few shapes, and has little but its mesh to spend them on.
  c.mesh = dice.nearby(d.meshes, !oversized && dice.percent(d.compiles_on.empty() ? 30 : 80) ? ranks : 1);
  c.q_len = round_up(c.q_len, length_step(d, c));
  c.kv_len = round_up(c.kv_len, length_step(d, c));
  c.exchange = dice.member_of<Exchange>(d.exchanges);
  c.shard_order = dice.member_of<ShardOrder>(d.shard_orders);
  // Many Ulysses kernels take only heads that divide, and all need several heads to use several ranks.
  if (c.mesh > 1 && c.mesh <= 16 && c.exchange == Exchange::kUlysses && dice.percent(40)) {
    const Index group = c.heads / c.kv_heads;
    c.kv_heads =
        round_up(c.kv_heads, group > 1 && dice.percent(50) ? c.mesh / std::gcd(c.mesh, group) : c.mesh);
    c.heads = c.kv_heads * group;
  }
}

}  // namespace attncheck
