// Loads a tile of one sequence's tokens, be they dense, packed or paged. The copy engine moves it, a box for
// each page. Where the pages are too small for that, or some of the tile is not in use, the lanes gather it
// instead. They put zeros for the unused tokens and do not read them, since that memory may hold NaN.
#pragma once

#include "kernels/cuda/hopper/ptx/tma.cuh"
#include "kernels/cuda/hopper/sequences.hpp"
#include "kernels/cuda/hopper/shared_tile.cuh"

namespace attncheck::kernels::cuda::hopper {

// A whole warp runs this. The constructor reads the page table, so build it before waiting for the buffer.
template <int kTokens>
class TileLoad {
 public:
  // The tile starts at token `first` of the span. Tokens before `first_used` are unused, as are those past
  // the end.
  __device__ TileLoad(const Paging& paging, const Span& span, int first, int first_used = 0)
      : box_tokens_(first >= first_used && span.count - first >= kTokens ? paging.box_tokens : 0) {
    const int end = min(span.count, first + kTokens);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int token = first + (round * kWarpSize + lane_index()) * max(box_tokens_, 1);
      places_[round] =
          first_used <= token && token < end ? place_of(paging, span, token) : Place{0, kNowhere};
    }
  }

  __device__ bool gathers() const { return box_tokens_ == 0; }

  // `tensor` has 16-bit elements, in whole vectors. Boxes count their bytes on `full`; the caller awaits what
  // is gathered.
  template <int kChannels>
  __device__ void start(SharedTile<kTokens, kChannels>& tile, const CUtensorMap& map,
                        const attncheck_tensor& tensor, int head, Barrier& full, bool evict_first) const {
    if (gathers()) return gather(tile, tensor, head);
    if (lane_index() == 0) full.expect(sizeof tile);
    const Place& place = places_[0];
    if (place.token == kNowhere) return;
#pragma unroll
    for (int panel = 0; panel < tile.kPanels; ++panel) {
      void* box = tile.panels[panel][lane_index() * box_tokens_];
      if (evict_first) {
        stream_box(box, map, full, panel * kPanelChannels, place.token, head, place.batch);
      } else {
        load_box(box, map, full, panel * kPanelChannels, place.token, head, place.batch);
      }
    }
  }

  // The same, with a page's panels one after the other. Prefill gains by that order, and decode loses.
  template <int kChannels>
  __device__ void start_by_page(SharedTile<kTokens, kChannels>& tile, const CUtensorMap& map,
                                const attncheck_tensor& tensor, int head, Barrier& full) const {
    if (gathers()) return gather(tile, tensor, head);
    if (lane_index() == 0) full.expect(sizeof tile);
#pragma unroll 1
    for (int lane = 0, token = 0; token < kTokens; ++lane, token += box_tokens_) {
      const Place place{__shfl_sync(kAllLanes, places_[0].batch, lane),
                        __shfl_sync(kAllLanes, places_[0].token, lane)};
      if (!elect_one()) continue;
#pragma unroll
      for (int panel = 0; panel < tile.kPanels; ++panel)
        load_box(tile.panels[panel][token], map, full, panel * kPanelChannels, place.token, head,
                 place.batch);
    }
  }

 private:
  static constexpr int kRounds = kTokens / kWarpSize;
  static constexpr int kNowhere = -1;
  static_assert(kTokens % kWarpSize == 0);
  static_assert(kTokens / kSwizzledTokens <= kWarpSize, "each box has a lane");

  // In a pool, a page and a slot.
  struct Place {
    int batch, token;
  };

  __device__ static Place place_of(const Paging& paging, const Span& span, unsigned token) {
    if (paging.table == nullptr) return {span.batch, span.first + static_cast<int>(token)};
    const auto slot = static_cast<int>(take_coordinate(token, paging.page_size));
    return {__ldg(paging.table + int64_t{span.batch} * paging.table_width + token), slot};
  }

  // Eight lanes take their eight tokens in turn, 128 bytes of each panel at once.
  template <int kChannels>
  __device__ void gather(SharedTile<kTokens, kChannels>& tile, const attncheck_tensor& tensor,
                         int head) const {
    constexpr int kLanes = SharedTile<kTokens, kChannels>::kPanelVectors;
    const int own_vector = lane_index() % kLanes;
    const int first_lane = lane_index() - own_vector;
    const int channels = static_cast<int>(tensor.shape[3]) - own_vector * kVectorChannels;
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      const Place place = place_in(round);
      const auto own_row = reinterpret_cast<uintptr_t>(
          &element<uint16_t>(tensor, offset_of(tensor, place.batch, head, place.token)));
      const unsigned present = __ballot_sync(kAllLanes, place.token != kNowhere) >> first_lane;
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        const auto* row = reinterpret_cast<const uint4*>(__shfl_sync(kAllLanes, own_row, i, kLanes));
#pragma unroll
        for (int panel = 0; panel < tile.kPanels; ++panel) {
          copy_vector(tile.panels[panel][round * kWarpSize + first_lane + i][own_vector ^ i],
                      row + panel * kLanes + own_vector,
                      (present & 1U << i) != 0 && panel * kPanelChannels < channels);
        }
      }
    }
  }

  // An index known only at run time would move the places out of the registers.
  __device__ Place place_in(int round) const {
    Place place = places_[0];
#pragma unroll
    for (int other = 1; other < kRounds; ++other) {
      if (other == round) place = places_[other];
    }
    return place;
  }

  int box_tokens_;
  Place places_[kRounds];  // of this lane's box, or of its tokens
};

}  // namespace attncheck::kernels::cuda::hopper
