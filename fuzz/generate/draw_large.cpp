// The usual budget pays for a long case with its batch and heads. But a split over the keys indexes its
// workspace by all three, and a persistent block carries its state from one head's tiles to the next's.
#include "fuzz/generate/draw_fields.hpp"

namespace attncheck {
namespace {

Index draw_group(Dice& dice, const OpDeclaration& d, Index largest) {
  return d.has(ATTNCHECK_GQA) && dice.percent(50) ? dice.between(2, largest) : 1;
}

// Just past a power of two, where a kernel turns to another path or runs out of a table.
Index draw_past(Dice& dice, Index limit) { return around_tile_multiple(dice, limit + 2, limit + limit / 8); }

void decode_in_batches(Dice& dice, const OpDeclaration& d, Case& c) {
  c.batch = dice.between(2, 3);
  c.kv_heads = dice.between(2, 3);
  c.heads = c.kv_heads * draw_group(dice, d, 4);
  c.q_len = dice.log_between(1, 15);
  c.kv_len = draw_past(dice, dice.one_of<Index>({1024, 2048, 4096, 8192}));
}

void prefill_in_batches(Dice& dice, const OpDeclaration& d, Case& c) {
  c.batch = c.kv_heads = 2;
  c.heads = c.kv_heads * draw_group(dice, d, 2);
  c.q_len = c.kv_len = draw_past(dice, dice.one_of<Index>({512, 1024, 1024, 2048}));
  if (d.has(ATTNCHECK_CROSS) && dice.percent(50)) c.q_len = around_tile_multiple(dice, 129, 400);
}

// More tiles of 128 queries than a GPU has processors, each with several tiles of keys.
void fill_the_gpu(Dice& dice, const OpDeclaration& d, Case& c) {
  const Index tiles = dice.percent(75) ? dice.between(150, 170) : dice.between(297, 320);
  const Index tiles_of_a_head = dice.weighted<Index>({{3, 2}, {1, 3}});
  c.q_len = c.kv_len = 128 * (tiles_of_a_head - 1) + dice.log_between(1, 128);
  if (d.has(ATTNCHECK_CROSS) && dice.percent(30)) c.kv_len = around_tile_multiple(dice, 130, 300);
  const Index group = draw_group(dice, d, 8);
  c.batch = dice.between(1, 5);
  c.kv_heads = ceil_div(tiles, tiles_of_a_head * c.batch * group);
  c.heads = c.kv_heads * group;
}

void one_long_square(Dice& dice, bool on_gpu, Case& c) {
  c.q_len = c.kv_len = draw_past(dice, dice.one_of<Index>({2048, 4096, on_gpu ? 8192 : 4096}));
}

void draw_attention_sizes(Dice& dice, const Declaration& declaration, Case& c) {
  const OpDeclaration& d = declaration.attention;
  enum class Kind : uint8_t { kDecode, kPrefill, kFullGpu, kLongSquare };
  // With `cross`, long rows and columns come cheaper one at a time.
  const bool cross = d.has(ATTNCHECK_CROSS);
  switch (dice.weighted<Kind>({{cross ? 4 : 0, Kind::kDecode},
                               {cross ? 3 : 5, Kind::kPrefill},
                               {4, Kind::kFullGpu},
                               {cross ? 1 : 3, Kind::kLongSquare}})) {
    case Kind::kDecode: return decode_in_batches(dice, d, c);
    case Kind::kPrefill: return prefill_in_batches(dice, d, c);
    case Kind::kFullGpu: return fill_the_gpu(dice, d, c);
    case Kind::kLongSquare: return one_long_square(dice, declaration.on_gpu, c);
  }
}

void draw_type_and_head_dim(Dice& dice, const OpDeclaration& d, Case& c) {
  c.dtype = dice.member_of<DType>(d.dtypes);
  c.head_dim = c.v_head_dim =
      dice.nearby(d.head_dims, dice.weighted<Index>({{3, 8}, {3, 16}, {1, 32}, {2, 64}, {1, 128}}));
}

}  // namespace

void draw_large_rope_shape(Dice& dice, const Declaration& declaration, Case& c) {
  draw_type_and_head_dim(dice, declaration.of(c.op), c);
  c.batch = dice.between(2, 3);
  c.heads = c.kv_heads = dice.log_between(2, 40);
  c.q_len = draw_past(dice, dice.one_of<Index>({256, 1024, 2048, 4096}));
}

void draw_large_attention_shape(Dice& dice, const Declaration& declaration, Case& c) {
  const OpDeclaration& d = declaration.attention;
  draw_type_and_head_dim(dice, d, c);
  draw_attention_sizes(dice, declaration, c);
  if (!d.v_head_dims.ranges.empty()) c.v_head_dim = dice.nearby(d.v_head_dims, c.head_dim);
  c.mesh = dice.nearby(d.meshes, dice.percent(15) ? dice.between(2, 4) : 1);
  c.exchange = dice.member_of<Exchange>(d.exchanges);
  c.shard_order = dice.member_of<ShardOrder>(d.shard_orders);
  move_to_declared_lengths(dice, d, c);
}

}  // namespace attncheck
