// The producer: one warp that claims items and keeps the copy engine ahead of the consumers.
#pragma once

#include "kernels/cuda/hopper/ptx/tma.cuh"
#include "kernels/cuda/hopper/scheduler.cuh"

namespace attncheck::kernels::cuda::hopper {

template <class C>
class Producer {
 public:
  __device__ Producer(const Launch& launch, Shared<C>& shared) : launch_(launch), shared_(shared) {}

  __device__ void run() {
    for (unsigned index = first_item<C>(launch_.schedule); index < launch_.schedule.items;) {
      const Item item = item_at<C>(launch_, index);
      index = warp_uniform(feed(item));
    }
    if constexpr (kDefersValues) load_second(slot_.previous(), deferred_);
    shared_.empty[0][slot_.stage()].wait(slot_.parity() ^ 1);
    if (elect_one()) {
      shared_.steps[slot_.stage()].flags = kStop;
      shared_.full[0][slot_.stage()].arrive();
    }
  }

 private:
  // The forward pass multiplies by a tile's values one step after its keys.
  static constexpr bool kDefersValues = C::kPass == Pass::kForward;
  static constexpr int kPanels = SharedTile<C::kColumns, C::kHeadDim>::kPanels;

  struct Origin {
    int batch, head, token;
  };

  // Returns claim_item's next index. The claim comes late, so that no block sits on work that another could
  // do.
  __device__ unsigned feed(const Item& item) {
    if (elect_one()) prefetch_rows(item);
    const attncheck_tensor& kv_lens = launch_.call.kv_lens;
    int kv_len = kv_lens.rank > 0 ? element<int32_t>(kv_lens, item.batch) : INT_MAX;
    if constexpr (C::kFused) kv_len = min(kv_len, launch_.rows.length);
    const int kv_head = C::kRowsAreQueries ? item.head / launch_.group : item.head;
    TileWalk<C> walk(launch_, item, kv_len);
    unsigned flags = kFirstOfItem;
    unsigned next_index = 0;
    for (Visit visit = walk.first(); visit.tile >= 0; flags = 0) {
      const Visit following = walk.next();
      if (visit.partial) flags |= kPartial;
      if (following.tile < 0) {
        flags |= kLastOfItem;
        next_index = claim_item<C>(launch_.schedule);
      }
      const Origin origin{item.batch, C::kRowsAreQueries ? kv_head : visit.query_head,
                          visit.tile * C::kColumns};
      // Operands load in the order in which their buffers come free.
      if constexpr (!kDefersValues) load_second(slot_, origin);
      load_first({item, visit.query_head, origin.token, kv_len, alibi_slope(visit.query_head), flags},
                 origin);
      if constexpr (kDefersValues) {
        if (slot_.count > 0) load_second(slot_.previous(), deferred_);
        deferred_ = origin;
      }
      if ((flags & kFirstOfItem) != 0) load_rows(item);
      slot_ = slot_.next();
      visit = following;
    }
    return next_index;
  }

  __device__ float alibi_slope(int head) const {
    const attncheck_tensor& slopes = launch_.call.alibi_slopes;
    return C::kGeneral && slopes.rank > 0 ? element<float>(slopes, head) * launch_.alibi_unit : 0.0F;
  }

  template <int kTokens>
  __device__ static void load_tile(SharedTile<kTokens, C::kHeadDim>& tile, const CUtensorMap& map,
                                   Barrier& full, const Origin& origin) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      load_box(tile.panels[panel], map, full, panel * kPanelChannels, origin.token, origin.head,
               origin.batch);
    }
  }

  // The rows have one buffer, which comes free only just before it is needed again.
  __device__ void prefetch_rows(const Item& item) const {
#pragma unroll 1
    for (int row = item.first_row; row < item.first_row + C::kRows; row += kWarpgroupRows) {
      for (int operand = 0; operand < C::kResidents; ++operand) {
        for (int panel = 0; panel < kPanels; ++panel) {
          prefetch_box(launch_.resident[operand], panel * kPanelChannels, row, item.head, item.batch);
        }
      }
    }
  }

  __device__ void load_rows(const Item& item) {
    item_parity_ ^= 1;
#pragma unroll 1
    for (int warpgroup = 0; warpgroup < C::kWarpgroups; ++warpgroup) {
      shared_.resident_empty[warpgroup].wait(item_parity_);
      if (!elect_one()) continue;
      Barrier& full = shared_.resident_full[warpgroup];
      full.arrive_expecting(sizeof shared_.resident[warpgroup]);
      for (int operand = 0; operand < C::kResidents; ++operand) {
        load_tile(shared_.resident[warpgroup][operand], launch_.resident[operand], full,
                  {item.batch, item.head, item.first_row + warpgroup * kWarpgroupRows});
      }
    }
  }

  __device__ void load_first(const Step& step, const Origin& origin) {
    const uint32_t stage = slot_.stage();
    shared_.empty[0][stage].wait(slot_.parity() ^ 1);
    if (!elect_one()) return;
    shared_.steps[stage] = step;
    Barrier& full = shared_.full[0][stage];
    full.arrive_expecting(sizeof shared_.streamed[0][0] + (C::kGeneral ? sizeof shared_.tokens[0] : 0) +
                          (C::kRowsAreQueries ? 0 : sizeof shared_.lse[0] + sizeof shared_.minus_delta[0]));
    load_tile(shared_.streamed[0][stage], launch_.streamed[0], full, origin);
    if constexpr (C::kGeneral) {
      const int64_t first =
          surveyed_tile(launch_, launch_.columns, origin.batch, 0) * C::kColumns + origin.token;
      load_array(shared_.tokens[stage], launch_.columns.tokens + first, full);
    }
    if constexpr (!C::kRowsAreQueries) {
      const Statistics& statistics = launch_.statistics;
      const int64_t first =
          (int64_t{origin.batch} * launch_.columns.heads + origin.head) * statistics.pitch + origin.token;
      load_array(shared_.lse[stage], statistics.lse + first, full);
      load_array(shared_.minus_delta[stage], statistics.minus_delta + first, full);
    }
  }

  __device__ void load_second(Slot<C::kStages> slot, const Origin& origin) {
    shared_.empty[1][slot.stage()].wait(slot.parity() ^ 1);
    if (!elect_one()) return;
    Barrier& full = shared_.full[1][slot.stage()];
    full.arrive_expecting(sizeof shared_.streamed[1][0]);
    load_tile(shared_.streamed[1][slot.stage()], launch_.streamed[1], full, origin);
  }

  const Launch& launch_;
  Shared<C>& shared_;
  Slot<C::kStages> slot_;
  uint32_t item_parity_ = 0;
  Origin deferred_{};
};

}  // namespace attncheck::kernels::cuda::hopper
