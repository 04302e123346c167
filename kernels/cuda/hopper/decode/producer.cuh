// Decode's producer: one warp that walks its worker's share of the line, and keeps the ring full.
#pragma once

#include "kernels/cuda/hopper/decode/results.cuh"
#include "kernels/cuda/hopper/decode/ring.cuh"
#include "kernels/cuda/hopper/tile_load.cuh"

namespace attncheck::kernels::cuda::hopper::decode {

template <class C>
class Producer {
 public:
  __device__ Producer(const Launch& launch, Shared<C>& shared, const Share& share, int worker, int kv_head)
      : launch_(launch), shared_(shared), share_(share), worker_(worker), kv_head_(kv_head) {}

  __device__ void run() {
    for (int slot = 2 * worker_; slot < 2 * worker_ + 2; ++slot) post_merge(slot, {});
    const int begin = worker_ * share_.size;
    const int end = begin + share_.size;
    int position = share_.position;
    for (int index = share_.sequence; index < launch_.sequences.count && position < end; ++index) {
      const Items items = items_of(launch_, index, C::kKeys);
      for (int item = 0; item < items.count() && position < end; ++item, position += items.pitch()) {
        const Interval own{max(begin - position, 0), min(end - position, items.tiles) - 1};
        if (own.first <= own.last) take(index, items, item, own, position);
      }
    }
    post({.flags = kStop});
    wait_for_vectors();
  }

 private:
  // `own` are the item's tiles within the share, and `position` is the item's on the line.
  __device__ void take(int sequence, const Items& items, int item, Interval own, int position) {
    const Splitting& splitting = launch_.splitting;
    int first = own.first;
    int split_tiles = own.last + 1 - own.first;
    int first_slot = split_tiles == items.tiles ? kNoSlot : 2 * worker_ + (own.first == 0 ? 1 : 0);
    if (splitting.fixed) {
      // A worker takes the splits that start in its share.
      const FixedSplits splits = fixed_splits_of(splitting, items, C::kKeys);
      const int split = first == 0 ? 0 : (first - 1) / splits.tiles + 1;
      split_tiles = splits.tiles;
      first = split * split_tiles;
      first_slot = splits.count == 1 ? kNoSlot : first_fixed_slot(splitting, sequence, item) + split;
    }
    const Rows rows = items.rows_of(item);
    for (int slot = first_slot; first <= own.last; first += split_tiles, ++slot) {
      const int last = min(first + split_tiles, items.tiles) - 1;
      feed(items.sequence, rows, {items.first_tile + first, items.first_tile + last}, slot);
    }
    if (splitting.fixed || first_slot == kNoSlot) return;
    const int first_worker = position / share_.size;
    const int splits = (position + items.tiles - 1) / share_.size + 1 - first_worker;
    post_merge(first_slot, {rows, 2 * first_worker + 1, splits, worker_ - first_worker, splits});
  }

  __device__ void post_merge(int slot, const Merge& merge) const {
    if (!launch_.splitting.fixed && kv_head_ == 0 && lane_index() == 0)
      launch_.splitting.merges[slot] = merge;
  }

  __device__ void feed(const Sequence& sequence, const Rows& rows, Interval tiles, int slot) {
    if (rows.count < sequence.queries.count * launch_.group) {
      // These rows may see only some of the sequence's keys.
      const Interval queries{rows.first / launch_.group, (rows.first + rows.count - 1) / launch_.group};
      const Interval seen = tiles_seen(launch_.masks, sequence, queries, C::kKeys);
      tiles = {max(tiles.first, seen.first), min(tiles.last, seen.last)};
    }
    Step step{rows, sequence.keys.count, sequence.shift, slot, sequence.keys.count, kFirstOfItem};
    const int first_used = first_key_in_use(launch_.masks, sequence);
    int tile = tiles.first;
    do {
      if (tile <= tiles.last) step.first_key = tile * C::kKeys;
      if (tile >= tiles.last) step.flags |= kLastOfItem;
      load(sequence.keys, first_used, step);
      if ((step.flags & kFirstOfItem) != 0) prefetch_queries(rows);
      step.flags = 0;
    } while (++tile <= tiles.last);
  }

  // The consumers are still at the previous split.
  __device__ void prefetch_queries(const Rows& rows) const {
    constexpr int kLines = C::kHeadDim / kPanelChannels;
    const attncheck_tensor& q = launch_.q;
#pragma unroll 1
    for (int line = lane_index(); line < rows.count * kLines; line += kWarpSize) {
      const Row query = query_at(launch_, kv_head_, rows, line / kLines);
      const int channel = line % kLines * kPanelChannels;
      if (channel < q.shape[3])
        prefetch_line(&element<uint16_t>(q, offset_of(q, query.batch, query.head, query.token) + channel));
    }
  }

  __device__ void load(const Span& keys, int first_used, const Step& step) {
    const TileLoad<C::kKeys> tile_load(launch_.paging, keys, step.first_key, first_used);
    post(step);
    Stage<C>& stage = shared_.stages[place_.stage];
    Barrier& full = shared_.full[place_.stage];
    if (step.first_key < keys.count) {
      tile_load.start(stage.keys, launch_.key_map, launch_.key_words, kv_head_, full, launch_.evict_first);
      tile_load.start(stage.values, launch_.value_map, launch_.value_words, kv_head_, full,
                      launch_.evict_first);
      if (tile_load.gathers()) full.expect_vectors();
    }
    __syncwarp();
    if (lane_index() == 0) full.arrive();
    place_.advance(launch_.stages);
  }

  // The consumers learn of a step before its tile comes, and can fetch their queries meanwhile.
  __device__ void post(const Step& step) {
    shared_.empty[place_.stage].wait(place_.parity ^ 1);
    if (lane_index() != 0) return;
    shared_.steps[place_.stage] = step;
    shared_.posted[place_.stage].arrive();
  }

  const Launch& launch_;
  Shared<C>& shared_;
  const Share share_;
  const int worker_, kv_head_;
  RingPlace place_;
};

}  // namespace attncheck::kernels::cuda::hopper::decode
