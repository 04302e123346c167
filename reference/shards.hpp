// Shard padding: pad to the mesh, split, pad to blocks, and in the end merge and trim.
#pragma once

#include "reference/include/attncheck/shard_plan.hpp"
#include "reference/problem.hpp"

namespace attncheck {

// The public plan, in a case's terms.
struct ShardPlan : sharding::Plan {
  ShardPlan(Index length, Index mesh, Index block = 1, ShardOrder order = ShardOrder::kContiguous)
      : Plan(length, mesh, block, static_cast<sharding::Order>(order)) {}
};

// What one rank computes under all-gather: its own queries against every rank's keys. Padding holds zeros.
AttentionProblem rank_problem(const AttentionProblem& whole, const ShardPlan& queries, const ShardPlan& keys,
                              Index rank);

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
