// What the host hands to the decode kernels, and the functions that launch them.
//
// The queries of the heads that share a KV head are packed into one tile of rows, so K and V are read once.
// A block takes that tile over one split of the keys. Where a sequence has several, a merge follows.
#pragma once

#include <attncheck/plugin.h>
#include <cuda.h>
#include <cuda_runtime_api.h>

#include "kernels/cuda/hopper/tiling.hpp"

namespace attncheck::kernels::cuda::hopper::decode {

// One block starts or ends while the other keeps the memory busy. At head dim 256 only one has room.
constexpr int blocks_per_multiprocessor(int head_dim) { return head_dim == 256 ? 1 : 2; }

// As many as the registers hold scores for, beside the output.
constexpr int tile_keys(int head_dim) { return head_dim <= 128 ? 128 : (head_dim == 192 ? 32 : 64); }

// K or V. Only cache.cuh reads it.
struct Cache {
  CUtensorMap map;
  bool evict_first;  // whether L2 gives its tiles up before anything else
};

struct Launch {
  Cache keys, values;
  attncheck_attention call;
  int head_dim;     // of the compiled kernel
  int group;        // query heads for each KV head
  int tile_heads;   // how many of them one tile of rows holds
  int group_tiles;  // how many such tiles the group takes
  // Split s starts at first_key + s * split_keys. Both are multiples of the tile's keys.
  int first_key, split_keys, splits;
  // Float32 [splits * B, H, Sq, N]: weighted sums of V, and (reference score, sum of weights).
  attncheck_tensor partial_sums, partial_totals;
  unsigned blocks;
};

void launch_splits(const Launch& launch, cudaStream_t stream);
void launch_merge(const Launch& launch, cudaStream_t stream);

}  // namespace attncheck::kernels::cuda::hopper::decode
