// A narrow accumulator shows only in a long sum whose terms do not cancel and are not masked away. Fields
// that are drawn one by one seldom meet in such a case.
#include "fuzz/generate/draw_fields.hpp"

namespace attncheck {
namespace {

void sum_over_keys(Dice& dice, Case& c) {
  c.kv_len = dice.between(5000, 16000);
  c.q_len = dice.between(4, 12);
  c.backward = c.backward && dice.percent(70);
  c.values = c.backward ? Values::kAligned : dice.one_of({Values::kTies, Values::kOffset, Values::kDominant});
  c.do_values = DoValues::kOneHot;
}

void sum_over_queries(Dice& dice, Case& c) {
  c.q_len = dice.between(2000, 8000);
  c.kv_len = dice.between(2, 8);
}

void sum_over_group(Dice& dice, Case& c) {
  c.heads = dice.between(16, 64);
  c.q_len = c.kv_len = dice.between(16, 40);
}

// Under one V and a constant dO, the heads' terms have one sign.
void sum_over_bias_sharers(Dice& dice, Case& c) {
  c.heads = dice.between(200, 600);
  c.q_len = c.kv_len = dice.between(4, 12);
  c.bias = Bias::kNormal;
  c.bias_dtype = c.dtype;
  c.bias_axes = Axes::kNone;
  c.dbias = true;
}

void sum_over_ranks(Dice& dice, const OpDeclaration& d, Case& c) {
  c.mesh = dice.nearby(d.meshes, dice.between(24, 64));
  c.q_len = c.kv_len = c.mesh * dice.between(2, 4);
  c.block_q = c.block_kv = dice.one_of<Index>({1, 2, 4});
}

}  // namespace

void draw_long_sum(Dice& dice, const OpDeclaration& d, Case& c) {
  c.dtype =
      (d.dtypes & ATTNCHECK_BF16) != 0 && dice.percent(60) ? DType::kBf16 : dice.member_of<DType>(d.dtypes);
  c.head_dim = dice.nearby(d.head_dims, dice.one_of<Index>({8, 8, 16}));
  c.v_head_dim = d.v_head_dims.ranges.empty() ? c.head_dim : dice.nearby(d.v_head_dims, c.head_dim);
  c.layout = dice.member_of<Layout>(d.layouts);
  c.exchange = dice.member_of<Exchange>(d.exchanges);
  c.shard_order = dice.member_of<ShardOrder>(d.shard_orders);
  c.config = dice.between(0, std::max<Index>(1, std::ssize(d.configs)) - 1);
  c.seed = dice.between(1, 999'999);
  c.mesh = dice.nearby(d.meshes, 1);
  c.backward = d.backward;
  c.return_lse = d.has(ATTNCHECK_LSE);
  c.do_values = DoValues::kConstant;

  enum class Axis : uint8_t { kKeys, kQueries, kGroup, kRanks, kBiasSharers };
  const bool shares_bias =
      d.backward && d.has(ATTNCHECK_GQA) && d.has(ATTNCHECK_BIAS) && d.has(ATTNCHECK_D_BIAS);
  switch (dice.weighted<Axis>({{5, Axis::kKeys},
                               {d.backward ? 1 : 0, Axis::kQueries},
                               {d.backward && d.has(ATTNCHECK_GQA) ? 1 : 0, Axis::kGroup},
                               {d.meshes.at_least(4) ? 3 : 0, Axis::kRanks},
                               {shares_bias ? 1 : 0, Axis::kBiasSharers}})) {
    case Axis::kKeys: sum_over_keys(dice, c); break;
    case Axis::kQueries: sum_over_queries(dice, c); break;
    case Axis::kGroup: sum_over_group(dice, c); break;
    case Axis::kRanks: sum_over_ranks(dice, d, c); break;
    case Axis::kBiasSharers: sum_over_bias_sharers(dice, c); break;
  }
  if (!d.has(ATTNCHECK_CROSS)) c.q_len = c.kv_len = std::min<Index>(std::max(c.q_len, c.kv_len), 6000);
  move_to_declared_lengths(dice, d, c);
}

}  // namespace attncheck
