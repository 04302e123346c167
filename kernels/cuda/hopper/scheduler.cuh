// The order of work: which item a block takes next, and which tiles of columns that item visits.
// The producer's whole warp runs this.
#pragma once

#include "kernels/cuda/hopper/visibility.cuh"

namespace attncheck::kernels::cuda::hopper {

struct SectionPlace {
  unsigned head;
  unsigned rank;  // of the tile within its head, from the longest on
};

__device__ inline SectionPlace place_in_sections(const Sections& sections, unsigned tiles, unsigned index) {
  unsigned first_head = 0;
  unsigned heads = sections.first_heads;
  if (index >= heads * tiles) {
    index -= heads * tiles;
    first_head = heads + index / (sections.heads * tiles) * sections.heads;
    heads = sections.heads;
    index %= heads * tiles;
  }
  return {first_head + index % heads, index / heads};
}

template <class C>
__device__ Item item_at(const Launch& launch, unsigned index) {
  const unsigned tiles = launch.rows.tiles;
  auto [batch, rank] = place_in_sections(launch.schedule.sections, tiles, index);
  const unsigned head = take_coordinate(batch, launch.rows.heads);
  // Under a causal mask, the last queries and the first keys have the most to do.
  const unsigned tile = C::kRowsAreQueries ? tiles - 1 - rank : rank;
  return {static_cast<int>(batch), static_cast<int>(head), static_cast<int>(tile) * C::kRows};
}

// The index of this block's next item, in lane 0. From schedule.items on, there is none.
template <class C>
__device__ unsigned claim_item(const Schedule& schedule) {
  if (schedule.claimed == nullptr || lane_index() != 0) return schedule.items;
  return (C::kFused ? 0 : gridDim.x) + atomicAdd(schedule.claimed, 1U);
}

// An item of the fused pass waits for earlier ones, so none may belong to a block that has not started.
template <class C>
__device__ unsigned first_item(const Schedule& schedule) {
  return C::kFused ? warp_uniform(claim_item<C>(schedule)) : blockIdx.x;
}

struct Visit {
  int query_head;
  int tile;  // -1 after the last
  bool partial;
};

// The tiles of one item that are not empty, in order. The lanes class 32 tiles at a time.
template <class C>
class TileWalk {
 public:
  __device__ TileWalk(const Launch& launch, const Item& item, int kv_len)
      : launch_(launch), item_(item), kv_len_(kv_len), head_(item.head * heads_walked()) {}

  // An item with nothing to see still visits one tile, wholly masked, and so writes its zeros.
  __device__ Visit first() {
    const Visit visit = next();
    return visit.tile >= 0 ? visit : Visit{head_, 0, true};
  }

  __device__ Visit next() {
    if constexpr (C::kFused) {
      if (visit_.tile >= 0 && ++visit_.query_head < head_ + launch_.group) return visit_;
    }
    return visit_ = next_tile();
  }

 private:
  __device__ Visit next_tile() {
    while (pending_ == 0) {
      if (first_classed_ + kWarpSize < launch_.columns.tiles) {
        first_classed_ += kWarpSize;
      } else if (!C::kFused && head_ + 1 < (item_.head + 1) * heads_walked()) {
        ++head_;
        first_classed_ = 0;
      } else {
        return {head_, -1, false};
      }
      const int place = first_classed_ + lane_index();
      const Coverage coverage = place < launch_.columns.tiles
                                    ? tile_coverage<C>(launch_, item_, head_, kv_len_, tile_at(place))
                                    : Coverage{};
      pending_ = __ballot_sync(kAllLanes, coverage.any);
      full_ = __ballot_sync(kAllLanes, coverage.all);
    }
    const int lane = __ffs(static_cast<int>(pending_)) - 1;
    pending_ &= pending_ - 1;
    return {head_, tile_at(first_classed_ + lane), (full_ >> lane & 1U) == 0};
  }

  // Under causal ALiBi the last keys score highest. Taken first, they leave the softmax nothing to rescale.
  // The fused pass starts from the last queries, which all causal items see, and takes a tile's heads
  // together. An item then reaches each tile no sooner than the item before it, whose share of dQ comes
  // first.
  __device__ int tile_at(int place) const {
    const bool backwards =
        C::kFused || (C::kGeneral && C::kPass == Pass::kForward && launch_.call.alibi_slopes.rank > 0);
    return backwards ? launch_.columns.tiles - 1 - place : place;
  }

  // A tile of keys meets every query head of its group.
  __device__ int heads_walked() const { return C::kRowsAreQueries ? 1 : launch_.group; }

  const Launch& launch_;
  const Item item_;
  const int kv_len_;
  int head_;
  Visit visit_{0, -1, false};
  int first_classed_ = -kWarpSize;
  unsigned pending_ = 0;
  unsigned full_ = 0;
};

}  // namespace attncheck::kernels::cuda::hopper
