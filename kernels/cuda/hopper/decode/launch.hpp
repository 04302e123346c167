// What the host hands to the decode kernels, and the functions that launch them.
//
// The queries of the heads that share a KV head are packed into tiles of rows, so K and V are read once. An
// item is one such tile with its keys. The items' tiles of keys are laid end to end, and each worker takes a
// share of that line, with one block for each KV head. An item that is split has its parts merged.
#pragma once

#include <attncheck/plugin.h>
#include <cuda.h>
#include <cuda_runtime_api.h>

#include "kernels/cuda/hopper/sequences.hpp"
#include "kernels/cuda/hopper/tiling.hpp"

namespace attncheck::kernels::cuda::hopper::decode {

constexpr int kTileRows = 64;
constexpr int kWarpRows = 16;
constexpr int kFewestShareTiles = 2;  // less does not repay a merge
constexpr int kMostStages = 3;

// Fixed splits depend on their sequence alone.
constexpr int kFixedSplitKeys = 512;  // at least
constexpr int kMostFixedSplits = 32;

// One block starts or ends an item while the other keeps the memory busy. At head dim 256 only one has room.
constexpr int blocks_per_multiprocessor(int head_dim) { return head_dim == 256 ? 1 : 2; }

// A tile of K and one of V take 32 KB together, and 64 KB at head dim 256.
constexpr int tile_keys(int head_dim, bool quantised) { return head_dim == 64 || quantised ? 128 : 64; }

// A tile of rows. A sequence's rows go token by token, and within a token through the group's heads.
struct Rows {
  int batch, first_token;  // where the sequence's queries lie
  int first, count;
};

// One block's part in merging an item.
struct Merge {
  Rows rows;
  int first_slot, splits;  // with under two splits there is nothing to do
  int part, parts;
};

// As in the call.
struct Masks {
  int64_t q_offset, prefix, window_left, window_right;
  int causal;
};

// Of K or V, for each KV head.
struct Scales {
  const float* data;  // null where they are 1
  int64_t stride;
};

// Either items are split wherever a share ends, and each worker has two slots for partial results; or their
// splits are fixed, and each has `most_splits` slots.
struct Splitting {
  bool fixed;
  int most_splits;
  int most_queries;  // sequences with more have no fixed splits
  int items;         // that so many queries make
  int merge_parts;   // for each item with fixed splits
  Merge* merges;     // otherwise, for each slot
  int slots, slot_rows;
  float* sums;     // [slots, Hkv, slot_rows, head_dim]: weighted sums of V
  float2* totals;  // [slots, Hkv, slot_rows]: the reference score, and the sum of weights
};

// A short call feels each line of this that it waits for, so it holds only what is read, in that order.
struct Launch {
  CUtensorMap key_map, value_map;
  Paging paging;
  Sequences sequences;
  Masks masks;
  int kv_heads, group;
  int workers;
  int stages;               // of the ring that are used
  int head_dim, tile_keys;  // of the compiled kernel
  bool quantised;
  bool evict_first;  // whether L2 gives K and V up before anything else
  bool sink_in_lse;
  float scale, softcap;
  Splitting splitting;
  Scales k_scales, v_scales;
  const float* sinks;
  float* lse;
  attncheck_tensor q, out;
  attncheck_tensor key_words, value_words;
};

void launch_decode(const Launch& launch, bool overlaps_previous, cudaStream_t stream);
void launch_merge(const Launch& launch, cudaStream_t stream);

}  // namespace attncheck::kernels::cuda::hopper::decode
