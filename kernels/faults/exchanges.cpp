// Mistakes of one exchange or one token order: rings, Ulysses, and zigzag and striped shards.
#include <algorithm>
#include <vector>

#include "kernels/faults/faults.hpp"

namespace attncheck::kernels {
namespace {

template <Cargo kCargo>
struct StaysBehind : Mesh {
  using Mesh::Mesh;
  bool travels(Cargo cargo, bool last_step) const override {
    return cargo != kCargo && Mesh::travels(cargo, last_step);
  }
};

struct NoLastShift : Mesh {
  using Mesh::Mesh;
  bool travels(Cargo /*cargo*/, bool last_step) const override { return !last_step; }
};

struct VisitorFromTheOtherSide : Mesh {
  using Mesh::Mesh;
  int64_t visitor(int64_t rank, int64_t step, int64_t ranks) const override { return (rank + step) % ranks; }
};

struct LaterRanksSkipped : Mesh {
  using Mesh::Mesh;
  bool meets(const Call& call, const ShardExtent& queries, const ShardExtent& keys) const override {
    const bool plainly_causal = call.causal != 0 && call.prefix == 0 && call.q.shape[2] == call.k.shape[2];
    return !(plainly_causal && keys.rank > queries.rank) && Mesh::meets(call, queries, keys);
  }
};

// out = own * out + added * part
void blend(std::span<float> out, float own, std::span<const float> part, float added) {
  for (size_t c = 0; c < out.size(); ++c) out[c] = own * out[c] + added * part[c];
}

float log_add_exp(float a, float b) {
  const float highest = std::max(a, b);
  return highest == kMinusInfinity ? highest : highest + std::log1p(std::exp(std::min(a, b) - highest));
}

struct MergeWithoutRescale : HostMover {
  void merge_row(std::span<float> out, float& lse, std::span<const float> part,
                 float part_lse) const override {
    if (part_lse == kMinusInfinity) return;
    lse = log_add_exp(lse, part_lse);
    blend(out, 1, part, std::exp(part_lse - lse));
  }
};

struct MergeOfEmptyShards : HostMover {
  void merge_row(std::span<float> out, float& lse, std::span<const float> part,
                 float part_lse) const override {
    if (part_lse != kMinusInfinity) return HostMover::merge_row(out, lse, part, part_lse);
    const float own = std::exp(lse - log_add_exp(lse, part_lse));
    for (float& value : out) value *= own;
  }
};

struct MergeWithoutMax : HostMover {
  void merge_row(std::span<float> out, float& lse, std::span<const float> part,
                 float part_lse) const override {
    if (part_lse == kMinusInfinity) return;
    const float merged = lse == kMinusInfinity ? part_lse : lse + std::log1p(std::exp(part_lse - lse));
    blend(out, std::exp(lse - merged), part, std::exp(part_lse - merged));
    lse = merged;
  }
};

struct ZigzagAsOneRun : Mesh {
  using Mesh::Mesh;
  int64_t position_of(const Slot& slot) const override {
    if (slot.order != ATTNCHECK_ORDER_ZIGZAG) return token_in(slot);
    return slot.rank * slot.local_length / 2 + slot.index;
  }
};

struct ZigzagUndoneUnmirrored : Mesh {
  using Mesh::Mesh;
  int64_t destination_of(const Slot& slot) const override {
    if (slot.order != ATTNCHECK_ORDER_ZIGZAG || 2 * slot.index < slot.local_length) return token_in(slot);
    return token_in({slot.order, slot.ranks, slot.local_length, slot.ranks - 1 - slot.rank, slot.index});
  }
};

struct StripesTakenAsContiguous : Mesh {
  using Mesh::Mesh;
  int64_t position_of(const Slot& slot) const override {
    if (slot.order != ATTNCHECK_ORDER_STRIPED) return token_in(slot);
    return slot.rank * slot.local_length + slot.index;
  }
};

// A striped step is causal by local index, but the diagonal belongs to the future if the keys' rank is later.
struct StripedDiagonalKept : Flash {
  Interval reach(const Query& query) const override {
    const Call& call = query.call;
    Interval keys = Flash::reach(query);
    const bool striped_step =
        call.exchange == ATTNCHECK_EXCHANGE_RING && call.shard_order == ATTNCHECK_ORDER_STRIPED;
    if (striped_step && call.causal != 0 && keys.highest == query.position)
      keys.highest += call.ranks - 1 - call.rank;
    return keys;
  }
};

// Slopes have one axis, and masks and biases four.
template <int kAxes>
struct ByLocalHead : Mesh {
  using Mesh::Mesh;
  attncheck_tensor heads_of(const attncheck_tensor& tensor, int axis, int64_t first,
                            int64_t count) const override {
    return Mesh::heads_of(tensor, axis, tensor.rank == kAxes ? 0 : first, count);
  }
};

struct HeadsRoundedDown : Mesh {
  using Mesh::Mesh;
  int64_t heads_per_rank(int64_t heads, int64_t ranks) const override {
    return std::max<int64_t>(1, heads / ranks);
  }
};

struct KvHeadsTiled : Mesh {
  using Mesh::Mesh;
  int64_t kv_head_of(const Call& call, int64_t head) const override {
    const int64_t kv_heads = call.k.shape[1];
    if (kv_heads >= call.mesh) return Mesh::kv_head_of(call, head);
    return head / heads_per_rank(call.q.shape[1], call.mesh) % kv_heads;
  }
};

// Each step's backward pass reads the K and V that the first step saved.
struct BackwardKeepsOwnKeys : Mesh {
  using Mesh::Mesh;
  void backward(const Call& call, attncheck_context& context) const override {
    in_backward = true;
    Mesh::backward(call, context);
  }
  void forward(const Call& call, attncheck_context& context) const override {
    in_backward = false;
    Mesh::forward(call, context);
  }
  bool travels(Cargo cargo, bool last_step) const override {
    const bool is_saved = in_backward && (cargo == Cargo::kKeys || cargo == Cargo::kValues);
    return !is_saved && Mesh::travels(cargo, last_step);
  }
  mutable bool in_backward = false;
};

struct WindowOfLastQuery : Mesh {
  using Mesh::Mesh;
  bool meets(const Call& call, const ShardExtent& queries, const ShardExtent& keys) const override {
    const bool is_behind =
        call.window_left >= 0 && queries.highest + call.q_offset - keys.highest > call.window_left;
    return !is_behind && Mesh::meets(call, queries, keys);
  }
};

struct ColumnsInTokenOrder : HostMover {
  void gather(const attncheck_tensor& to, const attncheck_tensor& from, const attncheck_tensor& rows,
              const attncheck_tensor& columns, void* stream) const override {
    if (columns.rank != 1) return HostMover::gather(to, from, rows, columns, stream);
    std::vector<int32_t> in_order(static_cast<size_t>(columns.shape[0]));
    for (int32_t next = 0, c = 0; c < std::ssize(in_order); ++c)
      in_order[c] = integer_at(columns, c) < 0 ? -1 : next++;
    attncheck_tensor unshuffled = columns;
    unshuffled.data = in_order.data();
    HostMover::gather(to, from, rows, unshuffled, stream);
  }
};

struct RingSkipsTopLeft : Mesh {
  using Mesh::Mesh;
  bool meets(const Call& call, const ShardExtent& queries, const ShardExtent& keys) const override {
    Call unaligned = call;
    unaligned.q_offset = 0;
    return Mesh::meets(unaligned, queries, keys);
  }
};

// A step waits for K's transfer alone, and V's always ends a step later.
struct ValuesNotAwaited : Mesh {
  using Mesh::Mesh;
  int64_t visitor(int64_t rank, int64_t step, int64_t ranks) const override {
    current_step = step;
    return Mesh::visitor(rank, step, ranks);
  }
  bool travels(Cargo cargo, bool last_step) const override {
    return (cargo != Cargo::kValues || current_step > 0) && Mesh::travels(cargo, last_step);
  }
  mutable int64_t current_step = 0;
};

struct AllGatherNotTransposed : Flash {
  KvHead load_kv_head(const Call& call, int64_t b, int64_t kv_head) const override {
    if (call.exchange != ATTNCHECK_EXCHANGE_ALL_GATHER || !present(call.kv_positions))
      return Flash::load_kv_head(call, b, kv_head);
    const int64_t keys = call.k.shape[2], slots = keys / call.ranks;
    const int64_t heads = call.k.shape[1], planes = call.k.shape[0] * heads;
    KvHead head{Rows(keys, call.k.shape[3]), Rows(keys, call.v.shape[3])};
    for (int64_t n = 0; n < keys; ++n) {
      const int64_t shard = (b * heads + kv_head) * call.ranks + n / slots;
      const int64_t plane = shard % planes, source = shard / planes * slots + n % slots;
      load_row(call.k, plane / heads, plane % heads, source, head.k[n]);
      load_row(call.v, plane / heads, plane % heads, source, head.v[n]);
    }
    return head;
  }
};

struct ZigzagHalvesWithoutCausal : Flash {
  static bool is_in_first_chunk(const attncheck_tensor& positions, int64_t n) {
    return integer_at(positions, n) == integer_at(positions, 0) + n;
  }
  bool sees(const Query& query, int64_t n) const override {
    const Call& call = query.call;
    const bool is_step = call.exchange == ATTNCHECK_EXCHANGE_RING && present(call.kv_positions) &&
                         call.shard_order == ATTNCHECK_ORDER_ZIGZAG;
    if (is_step && call.causal == 0 && call.max_q_len == call.max_kv_len) {
      const int64_t own = integer_at(call.q_positions, 0), visiting = integer_at(call.kv_positions, 0);
      if (visiting < own && !is_in_first_chunk(call.kv_positions, n)) return false;
      if (visiting > own && is_in_first_chunk(call.q_positions, query.i)) return false;
    }
    return Flash::sees(query, n);
  }
};

struct ZigzagSecondPositionsDescend : Mesh {
  using Mesh::Mesh;
  int64_t position_of(const Slot& slot) const override {
    if (slot.order != ATTNCHECK_ORDER_ZIGZAG || 2 * slot.index < slot.local_length) return token_in(slot);
    Slot in_first_chunk = slot;
    in_first_chunk.index -= slot.local_length / 2;
    return slot.ranks * slot.local_length - 1 - token_in(in_first_chunk);
  }
};

struct StripesUndoneByStripingAgain : Mesh {
  using Mesh::Mesh;
  int64_t destination_of(const Slot& slot) const override {
    if (slot.order != ATTNCHECK_ORDER_STRIPED) return token_in(slot);
    const int64_t joined = slot.rank * slot.local_length + slot.index;
    return joined % slot.ranks * slot.local_length + joined / slot.ranks;
  }
};

// The shards' lengths do not travel, since all are taken to be equal.
struct RingKeysBoundedByOwnCount : Flash {
  bool sees(const Query& query, int64_t n) const override {
    const Call& call = query.call;
    const bool in_ring = call.ranks > 1 && call.exchange == ATTNCHECK_EXCHANGE_RING;
    return (!in_ring || n < call.q_valid) && Flash::sees(query, n);
  }
};

// The padding is trimmed, but the order is not undone. A ring has a list for each rank, and is right.
struct BiasGradientColumnsInShardOrder : HostMover {
  void scatter_add(const attncheck_tensor& to, const attncheck_tensor& from, const attncheck_tensor& rows,
                   const attncheck_tensor& columns, void* stream) const override {
    if (columns.rank != 1) return HostMover::scatter_add(to, from, rows, columns, stream);
    std::vector<int32_t> list(static_cast<size_t>(columns.shape[0]));
    for (int32_t next = 0, n = 0; n < std::ssize(list); ++n)
      list[n] = integer_at(columns, n) < 0 ? -1 : next++;
    attncheck_tensor trimmed = columns;
    trimmed.data = list.data();
    HostMover::scatter_add(to, from, rows, trimmed, stream);
  }
};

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

void add_exchange_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<StaysBehind<Cargo::kSegments>>(
      "ring-ids-stay", "K and V go round the ring, but their segment ids stay on their rank"));
  catalogue.add(cpu_listing<StaysBehind<Cargo::kPositions>>(
      "ring-positions-stay", "visiting keys are masked by the positions of the rank's own keys"));
  catalogue.add(cpu_listing<NoLastShift>(
      "ring-gradients-not-home", "the last shift is left out, so dK and dV end one rank short of their own"));
  catalogue.add(cpu_listing<VisitorFromTheOtherSide>(
      "ring-wrong-direction",
      "a step takes its keys to be from rank + step, though they are from rank - step"));
  catalogue.add(cpu_listing<LaterRanksSkipped>(
      "ring-skips-later-ranks",
      "a causal ring skips the keys of later ranks, which only contiguous shards allow"));
  catalogue.add(cpu_listing<MergeWithoutRescale>(
      "ring-merge-unscaled", "a merge does not rescale the result so far to the new LSE"));
  catalogue.add(cpu_listing<MergeOfEmptyShards>(
      "ring-merge-empty-shard", "merging a masked shard before any visible key takes exp(-inf + inf)"));
  catalogue.add(cpu_listing<MergeWithoutMax>(
      "ring-merge-overflows",
      "a merge adds log(1 + exp(new - old)), which overflows when a shard's level is far higher"));
  catalogue.add(cpu_listing<ZigzagAsOneRun>(
      "zigzag-one-run", "the positions of a zigzag shard's second chunk run on from its first"));
  catalogue.add(cpu_listing<ZigzagUndoneUnmirrored>(
      "zigzag-undone-unmirrored", "the results of rank r's second chunk go to chunk n + r, not 2n - 1 - r"));
  catalogue.add(cpu_listing<StripesTakenAsContiguous>(
      "striped-as-contiguous", "striped shards are masked by the positions of contiguous ones"));
  catalogue.add(cpu_listing<StripedDiagonalKept>(
      "striped-diagonal-kept", "a causal ring step keeps the local diagonal even for a later rank's stripe"));
  catalogue.add(
      cpu_listing<ByLocalHead<1>>("ulysses-local-slopes", "ALiBi's slopes are indexed by the local head"));
  catalogue.add(cpu_listing<ByLocalHead<4>>("ulysses-local-mask-heads",
                                            "the mask and the bias are indexed by the local head"));
  catalogue.add(cpu_listing<HeadsRoundedDown>(
      "ulysses-heads-dropped", "the heads are rounded down to the mesh, so the last belong to no rank"));
  catalogue.add(cpu_listing<KvHeadsTiled>(
      "ulysses-kv-heads-tiled",
      "with fewer KV heads than ranks, they are tiled over the ranks instead of repeated"));
  catalogue.add(cpu_listing<BackwardKeepsOwnKeys>(
      "ring-backward-own-keys",
      "every step of a ring's backward pass uses the rank's own K and V, and not the visiting ones"));
  catalogue.add(cpu_listing<WindowOfLastQuery>("ring-window-of-last-query",
                                               "a ring skips a shard of keys that is left of the window of "
                                               "the rank's last query, though earlier queries see it"));
  catalogue.add(cpu_listing<ColumnsInTokenOrder>("mesh-columns-in-token-order",
                                                 "the columns of the mask and the bias stay in token order, "
                                                 "though the gathered keys are in zigzag or striped order"));
  catalogue.add(cpu_listing<RingSkipsTopLeft>(
      "ring-skips-top-left",
      "a causal ring chooses the shards to skip without the bottom-right offset, so it loses visible keys "
      "when there are more keys than queries"));
  catalogue.add(cpu_listing<ValuesNotAwaited>(
      "ring-values-not-awaited",
      "a ring does not wait for V, so each step after the first pairs its K with the V of the step before"));
  catalogue.add(cpu_listing<AllGatherNotTransposed>(
      "all-gather-not-transposed",
      "an all-gather's K and V of [ranks, B, Hkv, S] are viewed as [B, Hkv, ranks * S] without a transpose, "
      "so with several batch rows or KV heads each gets shards of the others"));
  catalogue.add(cpu_listing<ZigzagHalvesWithoutCausal>(
      "zigzag-halves-without-causal",
      "with as many queries as keys, a zigzag ring takes its causal shortcuts even without a causal mask: an "
      "earlier rank's second chunk of keys is skipped, and a later rank's keys meet only the second chunk of "
      "queries"));
  catalogue.add(cpu_listing<ZigzagSecondPositionsDescend>(
      "zigzag-second-positions-descend",
      "the positions of a zigzag shard's second chunk are the mirror images of its first's, and so descend "
      "while its tokens ascend, for queries and keys, in the causal mask, windows, kv_lens and ALiBi"));
  catalogue.add(cpu_listing<StripesUndoneByStripingAgain>(
      "stripes-undone-by-striping-again",
      "striped results are put back by the permutation that dealt the tokens, and not by its inverse, so the "
      "rows of O, LSE and the gradients are permuted unless a shard has one token or as many as there are "
      "ranks; the backward pass uses that O and LSE"));
  catalogue.add(cpu_listing<RingKeysBoundedByOwnCount>(
      "ring-keys-bounded-by-own-count",
      "each step of a ring bounds its shard of keys by the rank's own number of queries, in both passes, so "
      "a rank with fewer queries than a shard has keys loses that shard's last keys"));
  catalogue.add(also_declaring(
      ATTNCHECK_D_BIAS,
      cpu_listing<BiasGradientColumnsInShardOrder>(
          "mesh-dbias-columns-in-shard-order",
          "after an all-gather or under Ulysses, the columns of d_bias stay in the order of the zigzag or "
          "striped shards, and not of the keys; its rows and the other gradients are right")));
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
