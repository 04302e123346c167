// One compiled decode kernel's constants, and the ring through which its producer feeds its consumers.
#pragma once

#include "kernels/cuda/hopper/decode/shares.cuh"

namespace attncheck::kernels::cuda::hopper::decode {

constexpr int kConsumerWarps = kTileRows / kWarpRows;
constexpr int kConsumerThreads = kConsumerWarps * kWarpSize;
constexpr int kThreads = kConsumerThreads + kWarpSize;
constexpr int kNoSlot = -1;

template <class ElementType, int kHeadDimValue, bool kQuantisedValue>
struct Config {
  using Element = ElementType;
  static constexpr int kHeadDim = kHeadDimValue;
  static constexpr bool kQuantised = kQuantisedValue;
  static constexpr int kBlocks = blocks_per_multiprocessor(kHeadDim);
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

struct RingPlace {
  int stage = 0;
  uint32_t parity = 0;

  __device__ void advance(int stages) {
    if (++stage == stages) *this = {0, parity ^ 1};
  }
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
  Stage<C> stages[kMostStages];
  Step steps[kMostStages];
  float2 totals[kConsumerWarps][kWarpRows];  // with the sums: (reference score, sum of weights)
  Barrier posted[kMostStages], full[kMostStages], empty[kMostStages];
  Survey<kThreads, C::kKeys> survey;
};

}  // namespace attncheck::kernels::cuda::hopper::decode
