#include "reference/shards.hpp"

#include "reference/bad_input.hpp"

namespace attncheck {
namespace {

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

ShardPlan::ShardPlan(Index length, Index mesh, Index block, ShardOrder order)
    : length_(length), mesh_(mesh), block_(block), order_(order) {
  if (length < 1 || mesh < 1 || block < 1)
    throw BadInput("a shard plan's length, mesh and block must be at least 1");
}

std::vector<int32_t> ShardPlan::positions(Index rank) const {
  if (rank < 0 || rank >= mesh_) throw BadInput("the rank must be at least 0 and below the mesh size");
  const Index local = local_length();
  const Index chunk = local / 2;
  const auto token_at = [&](Index slot) {
    switch (order_) {
      case ShardOrder::kZigzag:
        return slot < chunk ? rank * chunk + slot : (2 * mesh_ - 1 - rank) * chunk + slot - chunk;
      case ShardOrder::kStriped: return rank + slot * mesh_;
      case ShardOrder::kContiguous: break;
    }
    return rank * local + slot;
  };
  std::vector<int32_t> slots(static_cast<size_t>(block_padded_length()), -1);
  for (Index slot = 0; slot < local; ++slot) {
    if (token_at(slot) < length_) slots[slot] = static_cast<int32_t>(token_at(slot));
  }
  return slots;
}

std::vector<int32_t> ShardPlan::gathered_positions() const {
  std::vector<int32_t> all;
  for (Index rank = 0; rank < mesh_; ++rank) {
    const std::vector<int32_t> own = positions(rank);
    all.insert(all.end(), own.begin(), own.end());
  }
  return all;
}

AttentionProblem rank_problem(const AttentionProblem& whole, const ShardPlan& queries, const ShardPlan& keys,
                              Index rank) {
  AttentionProblem part = whole;
  const Positions own = part.q_positions = queries.positions(rank);
  const Positions gathered = part.kv_positions = keys.gathered_positions();
  part.q = take(whole.q, own, {});
  part.d_out = take(whole.d_out, own, {});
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
  if (mask.rows() % block_q != 0 || mask.columns() % block_kv != 0)
    throw BadInput("the mask must be padded to whole blocks");
  Tensor<uint8_t> map({mask.batch(), mask.heads(), mask.rows() / block_q, mask.columns() / block_kv});
  for_each_row(map.shape(), [&](Index b, Index h, Index row) {
    for (Index column = 0; column < map.columns(); ++column) {
      Index hidden = 0;
      for (Index i = row * block_q; i < (row + 1) * block_q; ++i) {
        const uint8_t* entries = mask.row(b, h, i) + column * block_kv;
        hidden += std::count(entries, entries + block_kv, 0);
      }
      const BlockClass kind = hidden == 0                    ? BlockClass::kFull
                              : hidden == block_q * block_kv ? BlockClass::kEmpty
                                                             : BlockClass::kPartial;
      map(b, h, row, column) = static_cast<uint8_t>(kind);
    }
  });
  return map;
}

}  // namespace attncheck
