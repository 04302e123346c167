// Held-out faults in meshes.
#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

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

// The sinks are replicated, so their gradient is taken to be so too.
struct SinkGradientNotAllReduced : Flash {
  void add_to_d_sinks(const Call& call, int64_t b, int64_t h, float sum) const override {
    const bool is_kept = call.rank == 0 || call.exchange == ATTNCHECK_EXCHANGE_ULYSSES;
    Flash::add_to_d_sinks(call, b, h, is_kept ? sum : 0);
  }
};

}  // namespace

void add_held_out_mesh_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<AllGatherNotTransposed>(
      "all-gather-not-transposed",
      "an all-gather's K and V of [ranks, B, Hkv, S] are viewed as [B, Hkv, ranks * S] without a transpose, "
      "so with several batch rows or KV heads each gets shards of the others"));
  catalogue.add(cpu_listing<ZigzagHalvesWithoutCausal>(
      "zigzag-halves-without-causal",
      "with as many queries as keys, a zigzag ring takes its causal shortcuts even without a causal mask: an "
      "earlier rank's second chunk of keys is skipped, and a later rank's keys meet only the second chunk of "
      "queries"));
  catalogue.add(also_declaring(
      kSinkFeatures, cpu_listing<SinkGradientNotAllReduced>(
                         "dsinks-not-all-reduced",
                         "after an all-gather or a ring, d_sinks is not summed over the ranks, and holds the "
                         "terms of the first rank's queries alone; the other gradients are right")));
}

}  // namespace attncheck::kernels
