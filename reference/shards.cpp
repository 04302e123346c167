#include "reference/shards.hpp"

namespace attncheck {
namespace {

static_assert(static_cast<int>(ShardOrder::kZigzag) == static_cast<int>(sharding::Order::kZigzag) &&
              static_cast<int>(ShardOrder::kStriped) == static_cast<int>(sharding::Order::kStriped));

using Positions = std::span<const int32_t>;

// The rows and columns at the given positions, with zeros for padding. No positions means all, in order.
template <class T>
Tensor<T> take(const Tensor<T>& whole, Positions rows, Positions columns) {
  if (whole.empty()) return {};
  Tensor<T> part({whole.batch(), whole.heads(), rows.empty() ? whole.rows() : std::ssize(rows),
                  columns.empty() ? whole.columns() : std::ssize(columns)});
  for_each_row(part.shape(), [&](Index b, Index h, Index slot) {
    const Index i = rows.empty() ? slot : rows[slot];
    if (i < 0) return;
    for (Index c = 0; c < part.columns(); ++c) {
      const Index column = columns.empty() ? c : columns[c];
      if (column >= 0) part(b, h, slot, c) = whole(b, h, i, column);
    }
  });
  return part;
}

}  // namespace

AttentionProblem rank_problem(const AttentionProblem& whole, const ShardPlan& queries, const ShardPlan& keys,
                              Index rank) {
  AttentionProblem part = whole;
  const Positions own = part.q_positions = queries.positions(rank);
  const Positions gathered = part.kv_positions = keys.gathered_positions();
  part.q = take(whole.q, own, {});
  part.d_out = take(whole.d_out, own, {});
  part.d_lse = take(whole.d_lse, own, {});
  part.k = take(whole.k, gathered, {});
  part.v = take(whole.v, gathered, {});
  part.q_segments = take(whole.q_segments, {}, own);
  part.kv_segments = take(whole.kv_segments, {}, gathered);
  part.mask = take(whole.mask, own, gathered);
  part.bias = take(whole.bias, own, gathered);
  part.mesh = 1;
  part.sampled_rows.clear();
  return part;
}

Tensor<uint8_t> block_map(const Tensor<uint8_t>& mask, Index block_q, Index block_kv) {
  Tensor<uint8_t> map({mask.batch(), mask.heads(), mask.rows() / block_q, mask.columns() / block_kv});
  for_each_row({mask.batch(), mask.heads(), 1, 1}, [&](Index b, Index h, Index) {
    const uint8_t* entries = mask.row(b, h, 0);
    const auto visible = [&](Index i, Index n) { return entries[i * mask.columns() + n] != 0; };
    std::ranges::transform(
        sharding::classify_blocks(mask.rows(), mask.columns(), block_q, block_kv, visible).classes,
        map.row(b, h, 0), [](sharding::BlockClass kind) { return static_cast<uint8_t>(kind); });
  });
  return map;
}

}  // namespace attncheck
