// Shard padding: pad to the mesh, split, pad to blocks, and in the end merge and trim.
#pragma once

#include "reference/problem.hpp"

namespace attncheck {

// How one sequence is dealt out over a mesh.
class ShardPlan {
 public:
  // Throws BadInput unless the length, mesh and block are all at least 1.
  ShardPlan(Index length, Index mesh, Index block = 1, ShardOrder order = ShardOrder::kContiguous);

  Index padded_length() const { return round_up(length_, order_ == ShardOrder::kZigzag ? 2 * mesh_ : mesh_); }
  Index local_length() const { return padded_length() / mesh_; }
  Index block_padded_length() const { return round_up(local_length(), block_); }

  // For each slot of the rank's block-padded shard, the token that it holds, or -1 for padding.
  std::vector<int32_t> positions(Index rank) const;
  // All ranks' positions, one after another, as an all-gather leaves them.
  std::vector<int32_t> gathered_positions() const;

 private:
  Index length_, mesh_, block_;
  ShardOrder order_;
};

// What one rank computes under all-gather: its own queries against every rank's keys. Padding holds zeros.
AttentionProblem rank_problem(const AttentionProblem& whole, const ShardPlan& queries, const ShardPlan& keys,
                              Index rank);

enum class BlockClass : uint8_t { kEmpty, kPartial, kFull };

// The class of each block of a mask whose sides are multiples of the block sizes.
Tensor<uint8_t> block_map(const Tensor<uint8_t>& mask, Index block_q, Index block_kv);

// Adds each row of a shard to its token's row of `whole`, and drops the padding. Starting from zeros, this
// puts the queries' results back in order and sums the keys' gradients over the ranks.
template <class Whole, class Shard>
void merge_rows(Tensor<Whole>& whole, const Tensor<Shard>& shard, std::span<const int32_t> positions) {
  for_each_row(shard.shape(), [&](Index b, Index h, Index slot) {
    if (positions[slot] < 0) return;
    for (Index c = 0; c < shard.columns(); ++c) whole(b, h, positions[slot], c) += shard(b, h, slot, c);
  });
}

}  // namespace attncheck
