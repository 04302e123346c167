// The line of work: each sequence's items, their splits, and each worker's share.
#pragma once

#include "kernels/cuda/hopper/decode/launch.hpp"
#include "kernels/cuda/hopper/sequences.cuh"

namespace attncheck::kernels::cuda::hopper::decode {

// Of one sequence. They all take the same length of the line.
struct Items {
  Sequence sequence;
  int rows;               // 0 if the sequence is left to prefill
  int first_tile, tiles;  // at least one, so that an empty sequence gets its zeros

  __device__ int count() const { return (rows + kTileRows - 1) / kTileRows; }
  // Starting and ending an item costs about as much as a tile, so a gap follows each.
  __device__ int pitch() const { return tiles + 1; }
  __device__ int length() const { return count() * pitch(); }

  __device__ Rows rows_of(int item) const {
    const int first = item * kTileRows;
    return {sequence.queries.batch, sequence.queries.first, first, min(rows - first, kTileRows)};
  }
};

__device__ inline Items items_of(const Launch& launch, int index, int tile_keys) {
  const Sequence sequence = sequence_at(launch.sequences, index);
  const int queries = sequence.queries.count;
  const Interval tiles = tiles_seen(launch.masks, sequence, {0, queries - 1}, tile_keys);
  return {sequence, queries <= launch.sequences.decode_queries ? queries * launch.group : 0, tiles.first,
          max(tiles.last + 1 - tiles.first, 1)};
}

struct FixedSplits {
  int tiles, count;
};

__device__ inline FixedSplits fixed_splits_of(const Splitting& splitting, const Items& items, int tile_keys) {
  const int tiles = max(kFixedSplitKeys / tile_keys, (items.tiles - 1) / kMostFixedSplits + 1);
  if (items.tiles <= tiles || items.sequence.queries.count > splitting.most_queries) return {items.tiles, 1};
  return {tiles, (items.tiles - 1) / tiles + 1};
}

__device__ inline int first_fixed_slot(const Splitting& splitting, int sequence, int item) {
  return (sequence * splitting.items + item) * splitting.most_splits;
}

// A worker's first slot is for the item that it continues, and its second for the one that it starts and
// leaves unfinished.
__device__ inline int slot_of(const Splitting& splitting, int first_slot, int split) {
  return first_slot + (splitting.fixed ? split : max(2 * split - 1, 0));
}

// A worker's part of the line.
struct Share {
  int size;                // the same for all workers
  int sequence, position;  // a sequence that starts no later than the share does, and where it starts
};

__device__ inline int share_size(const Launch& launch, int line_length) {
  return max((line_length + launch.workers - 1) / launch.workers, kFewestShareTiles);
}

// Every block measures the whole line, which is sooner done than a kernel of its own could start.
template <int kThreads, int kTileKeys>
class Survey {
 public:
  // The whole block calls it, and it ends in a barrier.
  __device__ Share find(const Launch& launch, int worker) {
    const Sequences& sequences = launch.sequences;
    if (sequences.alike) {
      const int length = items_of(launch, 0, kTileKeys).length();
      const int size = share_size(launch, sequences.count * length);
      const int sequence = worker * size / length;
      __syncthreads();
      return {size, sequence, sequence * length};
    }
    // Each thread measures a run of sequences.
    const int run = (sequences.count + kThreads - 1) / kThreads;
    const int first = static_cast<int>(threadIdx.x) * run;
    int own = 0;
#pragma unroll 1
    for (int index = first; index < min(first + run, sequences.count); ++index)
      own += items_of(launch, index, kTileKeys).length();

    const int warp = static_cast<int>(threadIdx.x / kWarpSize);
    int end = running_sum(own);
    if (lane_index() == kWarpSize - 1) warp_lengths_[warp] = end;
    if (threadIdx.x == 0) share_ = {0, sequences.count, 0};  // for a worker past the line's end
    __syncthreads();
    int length = 0;
    for (int other = 0; other < kWarps; ++other) {
      if (other == warp) end += length;
      length += warp_lengths_[other];
    }
    const int size = share_size(launch, length);
    if (end - own <= worker * size && worker * size < end) share_ = {size, first, end - own};
    __syncthreads();
    return share_;
  }

 private:
  static constexpr int kWarps = kThreads / kWarpSize;

  __device__ static int running_sum(int value) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, value, distance);
      if (lane_index() >= distance) value += earlier;
    }
    return value;
  }

  int warp_lengths_[kWarps];
  Share share_;
};

}  // namespace attncheck::kernels::cuda::hopper::decode
