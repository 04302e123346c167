// Held-out faults in meshes.
#include <algorithm>
#include <vector>

#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

// Only the kernel's call is under the test that skips a step, and not the merge.
struct SkippedStepMergesStaleResult : HostMover {
  // Each pass starts with an upload.
  void upload(const attncheck_tensor& to, std::span<const int32_t> values, void* stream) const override {
    step_lse = nullptr;
    HostMover::upload(to, values, stream);
  }
  void merge(const PartialAttention& merged, const PartialAttention& part, void* stream) const override {
    step_lse = part.lse.data;
    HostMover::merge(merged, part, stream);
  }
  void fill(const attncheck_tensor& to, float value, void* stream) const override {
    if (to.data != step_lse) HostMover::fill(to, value, stream);
  }
  mutable const void* step_lse = nullptr;
};

// The reordering for load balance is applied to Q, K and V alone.
struct SegmentsNotReordered : HostMover {
  void gather(const attncheck_tensor& to, const attncheck_tensor& from, const attncheck_tensor& rows,
              const attncheck_tensor& columns, void* stream) const override {
    if (from.dtype != ATTNCHECK_INT32) return HostMover::gather(to, from, rows, columns, stream);
    std::vector<int32_t> list(static_cast<size_t>(element_count(rows)));
    for (int32_t next = 0, n = 0; n < std::ssize(list); ++n) list[n] = integer_at(rows, n) < 0 ? -1 : next++;
    attncheck_tensor in_order = rows;
    in_order.data = list.data();
    HostMover::gather(to, from, in_order, columns, stream);
  }
};

bool follows_all_gather(const Call& call) {
  return present(call.kv_positions) && call.exchange != ATTNCHECK_EXCHANGE_RING &&
         call.exchange != ATTNCHECK_EXCHANGE_ULYSSES;
}

// The cut is right only while each key's slot is its position.
struct GatheredKeysCutAtLastQuery : Flash {
  std::vector<KeyTile> key_tiles(const Call& call) const override {
    if (!follows_all_gather(call) || call.causal == 0 || call.prefix > 0) return Flash::key_tiles(call);
    int64_t end = 0;
    for (int64_t i = 0; i < call.q.shape[2]; ++i) {
      if (!is_padding_query(call, 0, i)) end = std::max(end, query_position(call, i) + 1);
    }
    Call cut = call;
    cut.k.shape[2] = std::min(call.k.shape[2], end);
    return Flash::key_tiles(cut);
  }
};

// This fills the buffer that is sent, in which each rank has a part of its own.
struct ReduceScatterWithoutPadding : Flash {
  void store_key_gradients(const Call& call, int64_t b, int64_t kv_head, const KvHead& sums) const override {
    if (!follows_all_gather(call)) return Flash::store_key_gradients(call, b, kv_head, sums);
    const int64_t chunks = int64_t{call.ranks} * (call.shard_order == ATTNCHECK_ORDER_ZIGZAG ? 2 : 1);
    const int64_t length = round_up(call.kv_valid, chunks) / call.ranks, slots = call.k.shape[2] / call.ranks;
    for (int64_t n = 0; n < call.k.shape[2]; ++n) {
      const int64_t source = n / slots * length + n % slots;
      store_row(call.dk, b, kv_head, n, sums.k[source]);
      store_row(call.dv, b, kv_head, n, sums.v[source]);
    }
  }
};

}  // namespace

void add_held_out_mesh_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<SkippedStepMergesStaleResult>(
      "ring-skipped-step-merges-stale-result",
      "when a ring skips a shard, as one that is all in the future or all padding, it still merges the "
      "step's buffers, so the last shard that the rank attended to counts once more in O and LSE; the "
      "backward pass uses that O and LSE"));
  catalogue.add(cpu_listing<SegmentsNotReordered>(
      "mesh-segments-not-reordered",
      "the segment ids of queries and keys are dealt to the ranks in token order, though the tokens are "
      "in zigzag or striped shards, so tokens get others' ids, in both passes"));
  catalogue.add(cpu_listing<GatheredKeysCutAtLastQuery>(
      "all-gather-cut-at-last-query",
      "causal and without a prefix, a rank cuts the all-gathered keys after the slot whose number is its "
      "last query's position, in both passes, so it loses the visible keys that zigzag or striped order, "
      "or the shards' block padding, puts in later slots"));
  catalogue.add(cpu_listing<ReduceScatterWithoutPadding>(
      "reduce-scatter-without-padding",
      "after an all-gather, rank r's part of dK and dV is taken from r times a shard's length before "
      "block padding, and not after it, so with padded shards all ranks but the first get other keys' "
      "gradients or padding's zeros; dQ is right"));
}

}  // namespace attncheck::kernels
