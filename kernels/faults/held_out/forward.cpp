// Held-out faults in the tiles, addressing and arithmetic of dense calls.
#include <algorithm>

#include "kernels/faults/held_out/held_out.hpp"
#include "kernels/variants/sequence_splits.hpp"

namespace attncheck::kernels {
namespace {

// The first tile is peeled off the loop, and has no rescale.
struct RescaleAfterProduct : Flash {
  void attend_tile(const Query& query, const KvHead& head, KeyTile tile, std::vector<float>& scores,
                   Running& running) const override {
    if (running.max == kMinusInfinity) return Flash::attend_tile(query, head, tile, scores, running);
    scores.clear();
    for (int64_t n = tile.first; n < tile.end; ++n)
      scores.push_back(sees(query, n) ? score(query, n, dot(query.q, head.k[n])) : hidden_score());
    const float highest = std::max(running.max, std::ranges::max(scores));
    const float shrink = exponential(running.max - highest);
    running.max = highest;
    running.sum *= shrink;
    accumulate(query, head, tile, scores, running);
    for (float& value : running.out) value *= shrink;
  }
};

// The shuffle that reduces the maximum is missing, and that of the row sum is not.
struct MaximumNotSharedByLanes : RowByRow {
  Running attend_row(const Query& query, const KvHead& head) const override {
    const int64_t keys = query.call.k.shape[2];
    Running row = start(query.call);
    std::vector<float> scores;
    for (int64_t lane = 0; lane < 4; ++lane) {
      Running own = start(query.call);
      for (int64_t n = 2 * lane; n < keys; n += 8)
        attend_tile(query, head, {n, std::min(keys, n + 2)}, scores, own);
      if (row.max == kMinusInfinity) row.max = own.max;
      row.sum += own.sum;
      add_scaled(row.out, 1, own.out);
    }
    return row;
  }
};

// The loads stop at a head's last token.
struct ChannelPaddingReadsNextToken : Flash {
  void load_unmasked(const attncheck_tensor& tensor, int64_t b, int64_t h, int64_t i,
                     std::span<float> row) const {
    for (; !row.empty() && i < tensor.shape[2]; ++i) {
      const size_t count = std::min(row.size(), static_cast<size_t>(tensor.shape[3]));
      load_row(tensor, b, h, i, row.first(count));
      row = row.subspan(count);
    }
  }
  Query load_query(const Call& call, int64_t b, int64_t h, int64_t i) const override {
    Query query = place_query(call, b, h, i);
    query.q.resize(static_cast<size_t>(round_up(call.q.shape[3], 16)));
    load_unmasked(call.q, b, h, i, query.q);
    return query;
  }
  KvHead load_kv_head(const Call& call, int64_t b, int64_t kv_head) const override {
    KvHead head = Flash::load_kv_head(call, b, kv_head);
    head.k = Rows(call.k.shape[2], round_up(call.k.shape[3], 16));
    for (int64_t n = 0; n < call.k.shape[2]; ++n) load_unmasked(call.k, b, kv_head, n, head.k[n]);
    return head;
  }
};

struct QueryScaledInEveryTile : RowByRow {
  float scale(const Call& /*call*/) const override { return 1; }
  Running attend_row(const Query& query, const KvHead& head) const override {
    Query scaled = query;
    Running running = start(query.call);
    std::vector<float> scores;
    for (const KeyTile& tile : key_tiles(query.call)) {
      if (skips(query, tile)) continue;
      for (float& value : scaled.q) value *= query.call.scale;
      attend_tile(scaled, head, tile, scores, running);
    }
    return running;
  }
};

struct LseBatchStrideFromKvHeads : Launcher {
  Call arguments(Call call) const override {
    if (present(call.lse)) call.lse.stride[0] = call.k.shape[1] * call.q.shape[2];
    return call;
  }
};

// The bound is left over from self-attention.
struct ValueLoadsBoundedByQueries : Flash {
  KvHead load_kv_head(const Call& call, int64_t b, int64_t kv_head) const override {
    KvHead head = Flash::load_kv_head(call, b, kv_head);
    if (present(call.kv_positions)) return head;
    for (int64_t n = call.q.shape[2]; n < call.k.shape[2]; ++n) std::ranges::fill(head.v[n], 0.0F);
    return head;
  }
};

}  // namespace

void add_held_out_forward_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<RescaleAfterProduct>(
      "rescale-after-product",
      "when a later tile of 64 keys raises the running maximum, O is rescaled after that tile's P V is added "
      "and not before, so the new term shrinks too; LSE is right"));
  catalogue.add(cpu_listing<MaximumNotSharedByLanes>(
      "maximum-not-shared-by-lanes",
      "the four lanes that hold a row's keys two by two each keep their own maximum, so their sums are added "
      "at different levels; LSE takes the maximum of the first lane that sees a key"));
  catalogue.add(cpu_listing<ForwardOnly<ChannelPaddingReadsNextToken>>(
      "channel-padding-reads-next-token",
      "the forward pass pads the head dim to a multiple of 16 without masking its loads, so q.k also "
      "includes the first channels of the next query and the next key"));
  catalogue.add(cpu_listing<ForwardOnly<QueryScaledInEveryTile>>(
      "q-scaled-in-every-tile",
      "the forward pass multiplies Q by the scale in place for each tile of 64 keys, so the second tile that "
      "a query visits has the scale squared, and so on"));
  catalogue.add(cpu_listing<ForwardOnly<LseBatchStrideFromKvHeads>>(
      "lse-batch-stride-from-kv-heads",
      "with GQA and several batch rows, the forward pass stores LSE's batch rows Hkv heads apart, and not H, "
      "so they overlap and the tensor's end is not written"));
  catalogue.add(cpu_listing<ForwardOnly<ValueLoadsBoundedByQueries>>(
      "v-loads-bounded-by-q-len",
      "on one device, the forward pass masks its loads of V by q_len, so with more keys than queries the "
      "later values are zeros; LSE is right"));
}

}  // namespace attncheck::kernels
