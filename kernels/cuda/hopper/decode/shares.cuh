// The line of work: each sequence's items, their splits, and each worker's share.
#pragma once

#include "kernels/cuda/hopper/decode/launch.hpp"
#include "kernels/cuda/hopper/sequences.cuh"

namespace attncheck::kernels::cuda::hopper::decode {

__device__ inline void mark(const Launch& launch, int what, int base = 0) {
  if (launch.trace != nullptr && lane_index() == 0) {
    unsigned long long t;
    asm volatile("mov.u64 %0, %globaltimer;" : "=l"(t));
    if (what == 7) asm volatile("{.reg .b32 s; mov.u32 s, %smid; cvt.u64.u32 %0, s;}" : "=l"(t));
    launch.trace[(base + blockIdx.x) * 8 + what] = t;
  }
}  // TUNE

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

// How the line is shared out.
struct Shares {
  int early_workers;
  int early_size, late_size;

  __device__ static Shares of(const Launch& launch, int length) {
    const int early_workers = launch.workers - launch.late_workers;
    const int late_size = static_cast<int>(int64_t{length} * launch.late_share >> 16);
    const unsigned early_length = length - late_size * launch.late_workers;
    return {early_workers,
            max(static_cast<int>((early_length + early_workers - 1) / early_workers), kFewestShareTiles),
            late_size};
  }

  __device__ int begin(int worker) const {
    return min(worker, early_workers) * early_size + max(worker - early_workers, 0) * late_size;
  }

  __device__ int worker_at(int position) const {
    const int late = position - early_workers * early_size;
    return late < 0 ? position / early_size : early_workers + late / late_size;
  }
};

// A sequence that starts no later than a worker's share does, and where it starts.
struct Start {
  int sequence, position;
};

// Every block measures the whole line, which is sooner done than a kernel of its own could start.
template <int kThreads, int kTileKeys>
class Survey {
 public:
  // The whole block calls it, and it ends in a barrier.
  __device__ Start find(const Launch& launch, int worker, Shares& shares) {
    const Sequences& sequences = launch.sequences;
    if (sequences.alike) {
      const int length = items_of(launch, 0, kTileKeys).length();
      shares = Shares::of(launch, sequences.count * length);
      const int sequence = shares.begin(worker) / length;
      __syncthreads();
      return {sequence, sequence * length};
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
    if (threadIdx.x == 0) start_ = {sequences.count, 0};  // for a worker past the line's end
    __syncthreads();
    int length = 0;
    for (int other = 0; other < kWarps; ++other) {
      if (other == warp) end += length;
      length += warp_lengths_[other];
    }
    shares = Shares::of(launch, length);
    if (end - own <= shares.begin(worker) && shares.begin(worker) < end) start_ = {first, end - own};
    __syncthreads();
    return start_;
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
  Start start_;
};

}  // namespace attncheck::kernels::cuda::hopper::decode
