// One compiled decode kernel's constants, and the ring through which its producer feeds its consumers.
#pragma once

#include "kernels/cuda/hopper/decode/shares.cuh"

namespace attncheck::kernels::cuda::hopper::decode {

constexpr int kConsumerWarps = 4;
constexpr int kConsumerThreads = kConsumerWarps * kWarpSize;
constexpr int kThreads = kConsumerThreads + kWarpSize;
constexpr int kWarpRows = kTileRows / kConsumerWarps;
constexpr int kNoSlot = -1;

template <class ElementType, int kHeadDimValue, bool kQuantisedValue>
struct Config {
  using Element = ElementType;
  static constexpr int kHeadDim = kHeadDimValue;
  static constexpr bool kQuantised = kQuantisedValue;
  static constexpr int kBlocks = blocks_per_multiprocessor(kHeadDim);
  // Two keep the memory busy, and more only slow it. An FP8 tile takes longer to use up.
  static constexpr int kStages = kQuantised ? 3 : 2;
  static constexpr int kKeys = tile_keys(kHeadDim, kQuantised);
  static constexpr int kSliceKeys = kKeys / kConsumerWarps;  // that a warp takes at a time
  static constexpr int kVectors = kHeadDim / kVectorChannels / (kQuantised ? 2 : 1);  // in a key
  using Tile = SharedTile<kKeys, kVectors * kVectorChannels>;
};

// One tile of keys, of one split of an item.
struct Step {
  Rows rows;
  int kv_len, shift;
  int slot;       // for the split's partial result; kNoSlot if it is the only one
  int first_key;  // kv_len if there is no tile, as for rows that see nothing
  unsigned flags;
};

template <class C>
union Stage {
  struct {
    typename C::Tile keys, values;
  };
  // A split's last stage then holds each warp's sums.
  float sums[kConsumerWarps][kWarpRows][C::kHeadDim];
};

template <class C>
struct Shared {
  Stage<C> stages[C::kStages];
  Step steps[C::kStages];
  float2 totals[kConsumerWarps][kWarpRows];  // with the sums: (reference score, sum of weights)
  Barrier posted[C::kStages], full[C::kStages], empty[C::kStages];
  Survey<kThreads, C::kKeys> survey;
};

}  // namespace attncheck::kernels::cuda::hopper::decode
