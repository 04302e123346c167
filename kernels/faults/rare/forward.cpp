// Held-out faults in the forward pass and its tiles.
#include <algorithm>
#include <bit>

#include "kernels/faults/rare/rare.hpp"
#include "kernels/variants/row_by_row.hpp"

namespace attncheck::kernels {
namespace {

// The line that copies the new maximum to the old one is missing from the loop's end.
struct OldMaximumNeverUpdated : Flash {
  void raise_max(Running& running, float tile_max) const override {
    running.max = tile_max;
    running.sum = 0;
    std::ranges::fill(running.out, 0.0F);
  }
};

// One masked step is enough only while all of a block's windows start in the same tile.
struct WindowMasksOneTile : Flash {
  Interval reach(const Query& query) const override {
    const Call& call = query.call;
    Interval keys = Flash::reach(query);
    if (call.window_left < 0 || present(call.q_positions)) return keys;
    const int64_t first = std::max<int64_t>(0, query.position - query.i % query_tile() - call.window_left);
    keys.lowest = std::min(keys.lowest, (first / key_tile() + 1) * key_tile());
    return keys;
  }
};

// Four lanes hold a row, so a third shuffle reaches the next row's.
struct RowSumShuffledTooFar : RowByRow {
  Running attend_row(const Query& query, const KvHead& head) const override {
    const Call& call = query.call;
    const KeyTile keys{0, call.k.shape[2]};
    Running running = attend_keys(query, head, keys);
    const int64_t neighbour = query.i ^ 1;
    if (!present(call.q_positions) && neighbour < call.q.shape[2])
      running.sum += attend_keys(load_query(call, query.b, query.h, neighbour), head, keys).sum;
    return running;
  }
};

// V's tile has one type for every build of the kernel.
struct ValuesStagedInFp16 : Flash {
  KvHead load_kv_head(const Call& call, int64_t b, int64_t kv_head) const override {
    KvHead head = Flash::load_kv_head(call, b, kv_head);
    for (int64_t n = 0; n < call.v.shape[2]; ++n) {
      for (float& value : head.v[n]) value = rounded(ATTNCHECK_FP16, value);
    }
    return head;
  }
};

// A tile's width must be a power of two, so a head dim of 96 is taken as 64 and 32.
struct SecondKeyPartWithoutOffset : Flash {
  KvHead load_kv_head(const Call& call, int64_t b, int64_t kv_head) const override {
    KvHead head = Flash::load_kv_head(call, b, kv_head);
    const size_t first_part = std::bit_floor(static_cast<size_t>(call.k.shape[3]));
    for (int64_t n = 0; n < call.k.shape[2]; ++n)
      load_row(call.k, b, kv_head, n, head.k[n].subspan(first_part));
    return head;
  }
};

}  // namespace

void add_rare_forward_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<OldMaximumNeverUpdated>(
      "old-maximum-never-updated",
      "the old maximum stays -inf from one tile of 64 keys to the next, so every tile rescales O and "
      "the row sum by 0, and O and LSE are those of the last tile that the query visits alone; the "
      "backward pass uses that O and LSE"));
  catalogue.add(cpu_listing<ForwardOnly<WindowMasksOneTile>>(
      "window-masks-one-tile",
      "on one device, the forward pass masks by the left window only in the first tile of 64 keys that "
      "a block of 32 queries visits, so a query whose window starts in the next tile also sees that "
      "tile's keys before its window; the backward pass uses that O and LSE"));
  catalogue.add(cpu_listing<RowSumShuffledTooFar>(
      "row-sum-shuffled-too-far",
      "on one device, the row sum is reduced over eight lanes and not a row's four, so queries 2m and "
      "2m + 1 both get the total of their two sums, each against its own maximum; O is too small and "
      "LSE too high, and the backward pass uses that O and LSE"));
  catalogue.add(cpu_listing<ForwardOnly<ValuesStagedInFp16>>(
      "values-staged-in-fp16",
      "the forward pass converts V to FP16 whatever the inputs' type, which is too coarse for float32, "
      "and overflows or underflows for BF16; LSE is right, and the backward pass takes Delta from that "
      "O"));
  catalogue.add(cpu_listing<ForwardOnly<SecondKeyPartWithoutOffset>>(
      "k-second-part-without-offset",
      "the forward pass cuts a head dim that is no power of two into the largest one that fits and the "
      "rest, but loads K's rest from channel 0, so in q.k the last channels of Q meet the first of K; "
      "the backward pass uses that O and LSE"));
}

}  // namespace attncheck::kernels
