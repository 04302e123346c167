// The producer of the ragged form. A paged tile is many small copies, so there are three warps: one claims
// items, posts their steps and loads Q, and the others follow it, and load K and V.
#pragma once

#include "kernels/cuda/hopper/overlap.cuh"
#include "kernels/cuda/hopper/scheduler.cuh"
#include "kernels/cuda/hopper/sequences.cuh"
#include "kernels/cuda/hopper/tile_load.cuh"

namespace attncheck::kernels::cuda::hopper::prefill {

template <class C>
class Producer {
 public:
  __device__ Producer(const Launch& launch, Shared<C>& shared) : launch_(launch), shared_(shared) {}

  __device__ void lead() {
    wait_for_previous_grid();  // which lists the tiles of rows
    const unsigned items = *launch_.ragged.items;
    for (unsigned index = blockIdx.x; index < items;) index = warp_uniform(feed(index));
    post({.flags = kStop}, {});
  }

  __device__ void follow(int operand) {
    const attncheck_tensor& tensor = operand == 0 ? launch_.call.k : launch_.call.v;
    for (;; slot_ = slot_.next()) {
      const uint32_t stage = slot_.stage();
      shared_.posted[stage].wait(slot_.parity());
      const Step& step = shared_.steps[stage];
      if ((step.flags & kStop) != 0) break;
      const RaggedStep& ragged = shared_.ragged_steps[stage];
      const int kv_head = ragged.kv_head;
      const TileLoad<C::kColumns> tile_load(launch_.ragged.paging, ragged.keys, step.first_column,
                                            ragged.first_used_key);
      // A step's record shares the buffer of its keys.
      shared_.empty[0][stage].arrive();
      if (operand == 1) shared_.empty[1][stage].wait(slot_.parity() ^ 1);
      load(tile_load, shared_.streamed[operand][stage], launch_.streamed[operand], tensor, kv_head,
           shared_.full[operand][stage]);
    }
    if (operand == 0 && lane_index() == 0) shared_.full[0][slot_.stage()].arrive();
  }

 private:
  // Returns claim_item's next index.
  __device__ unsigned feed(unsigned index) {
    const unsigned heads = launch_.rows.heads;
    const RowTile listed = launch_.ragged.row_tiles[index / heads];
    const Sequence& sequence = listed.sequence;
    const auto [head, rank] = place_in_sections(listed.sections, listed.count, index - listed.first * heads);
    const int first_query = (listed.count - 1 - static_cast<int>(rank)) * C::kRows;
    const Interval queries{first_query, min(first_query + C::kRows, sequence.queries.count) - 1};
    const Item item{sequence.queries.batch, static_cast<int>(head), sequence.queries.first + first_query};
    prefetch_rows(item);

    // An item with nothing to see still visits one tile, wholly masked, and so writes its zeros.
    const Interval tiles = tiles_seen(launch_.call, sequence, queries, C::kColumns);
    const Interval seen_by_all{keys_seen(launch_.call, sequence, queries.last).first,
                               keys_seen(launch_.call, sequence, queries.first).last};
    const RaggedStep ragged{sequence.keys, first_key_in_use(launch_.call, sequence),
                            item.head / launch_.group, sequence.shift - sequence.queries.first,
                            sequence.queries.first + sequence.queries.count};
    unsigned next_index = 0;
    unsigned flags = kFirstOfItem;
    int tile = tiles.first;
    do {
      const int first_key = tile * C::kColumns;
      if (first_key < seen_by_all.first || first_key + C::kColumns - 1 > seen_by_all.last) flags |= kPartial;
      if (tile >= tiles.last) {
        flags |= kLastOfItem;
        next_index = claim_item<C>(launch_.schedule);
      }
      post({item, item.head, first_key, ragged.keys.count, 0.0F, flags}, ragged);
      if ((flags & kFirstOfItem) != 0) load_rows(item, ragged.end_row);
      flags = 0;
    } while (++tile <= tiles.last);
    return next_index;
  }

  __device__ void post(const Step& step, const RaggedStep& ragged) {
    const uint32_t stage = slot_.stage();
    shared_.empty[0][stage].wait(slot_.parity() ^ 1);
    if (lane_index() == 0) {
      shared_.steps[stage] = step;
      shared_.ragged_steps[stage] = ragged;
      shared_.posted[stage].arrive();
    }
    slot_ = slot_.next();
  }

  __device__ void prefetch_rows(const Item& item) const {
    constexpr int kPanels = SharedTile<kWarpgroupRows, C::kHeadDim>::kPanels;
    if (lane_index() >= C::kWarpgroups * kPanels) return;
    prefetch_box(launch_.resident[0], lane_index() % kPanels * kPanelChannels,
                 item.first_row + lane_index() / kPanels * kWarpgroupRows, item.head, item.batch);
  }

  // Rows past the sequence's end are zero, so that no other sequence can sway this one's softmax.
  __device__ void load_rows(const Item& item, int end_row) {
    item_parity_ ^= 1;
#pragma unroll 1
    for (int warpgroup = 0; warpgroup < C::kWarpgroups; ++warpgroup) {
      const TileLoad<kWarpgroupRows> rows({.box_tokens = kWarpgroupRows}, {item.batch, 0, end_row},
                                          item.first_row + warpgroup * kWarpgroupRows);
      shared_.resident_empty[warpgroup].wait(item_parity_);
      load(rows, shared_.resident[warpgroup][0], launch_.resident[0], launch_.call.q, item.head,
           shared_.resident_full[warpgroup]);
    }
  }

  template <int kTokens>
  __device__ static void load(const TileLoad<kTokens>& tile_load, SharedTile<kTokens, C::kHeadDim>& tile,
                              const CUtensorMap& map, const attncheck_tensor& tensor, int head,
                              Barrier& full) {
    tile_load.start_by_page(tile, map, tensor, head, full);
    if (tile_load.gathers()) {
      wait_for_vectors();
      publish_shared_memory();
    }
    __syncwarp();
    if (lane_index() == 0) full.arrive();
  }

  const Launch& launch_;
  Shared<C>& shared_;
  Slot<C::kStages> slot_;
  uint32_t item_parity_ = 0;
};

}  // namespace attncheck::kernels::cuda::hopper::prefill
