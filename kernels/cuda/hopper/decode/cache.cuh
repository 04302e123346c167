// Where a sequence's keys and values lie, how many there are, and how a tile of them is loaded.
#pragma once

#include "kernels/cuda/hopper/decode/launch.hpp"
#include "kernels/cuda/hopper/ptx/tma.cuh"
#include "kernels/cuda/hopper/shared_tile.cuh"

namespace attncheck::kernels::cuda::hopper::decode {

__device__ inline int cached_length(const attncheck_attention& call, int batch) {
  const auto capacity = static_cast<int>(call.k.shape[2]);
  return call.kv_lens.rank > 0 ? min(element<int32_t>(call.kv_lens, batch), capacity) : capacity;
}

__device__ inline void prepare_loads(const Cache& cache) { prefetch_map(cache.map); }

// Starts to load the tile from `first` on, whose token is a multiple of kKeys. One thread calls it.
template <int kKeys, int kHeadDim>
__device__ void load_tile(SharedTile<kKeys, kHeadDim>& tile, const Cache& cache, const Row& first,
                          Barrier& full) {
  full.arrive_expecting(sizeof tile);
#pragma unroll
  for (int panel = 0; panel < tile.kPanels; ++panel) {
    const int channel = panel * kPanelChannels;
    if (cache.evict_first) {
      stream_box(tile.panels[panel], cache.map, full, channel, first.token, first.head, first.batch);
    } else {
      load_box(tile.panels[panel], cache.map, full, channel, first.token, first.head, first.batch);
    }
  }
}

}  // namespace attncheck::kernels::cuda::hopper::decode
