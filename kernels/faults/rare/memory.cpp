// Held-out faults in strides and memory.
#include <algorithm>
#include <vector>

#include "kernels/faults/rare/rare.hpp"
#include "kernels/variants/row_by_row.hpp"

namespace attncheck::kernels {
namespace {

// The two may share memory only if Q is kept in registers.
struct QueryTileSharedWithValues : RowByRow {
  Running attend_row(const Query& query, const KvHead& head) const override {
    const Call& call = query.call;
    if (present(call.q_positions) || call.q.shape[3] != call.v.shape[3])
      return attend_keys(query, head, {0, call.k.shape[2]});
    Query own = query;
    Running running = start(call);
    std::vector<float> scores;
    for (const KeyTile& tile : key_tiles(call)) {
      if (skips(own, tile)) continue;
      attend_tile(own, head, tile, scores, running);
      const int64_t n = tile.first + query.i % query_tile();
      if (n < tile.end) std::ranges::copy(head.v[n], own.q.begin());
    }
    return running;
  }
};

// One row index serves both results.
struct LseInOrderOfOut : Launcher {
  Call arguments(Call call) const override {
    if (present(call.q_positions) || !present(call.lse) || call.out.stride[1] >= call.out.stride[2])
      return call;
    call.lse.stride[1] = 1;
    call.lse.stride[2] = call.q.shape[1];
    return call;
  }
};

// An overlapping last vector is right for a store, but not for an addition.
struct LastDqVectorMovedBack : Flash {
  void add_pair(const Query& query, const KvHead& head, const Pair& pair, QueryGradient& gradient,
                KvHead& sums) const override {
    Flash::add_pair(query, head, pair, gradient, sums);
    const size_t width = gradient.dq.size();
    if (width < 8 || width % 8 == 0) return;
    add_scaled(std::span(gradient.dq).subspan(width - 8, 8 - width % 8),
               score_gradient(query, gradient, pair), head.k[pair.n].last(8));
  }
};

// Two neighbours in a long list of arguments change places.
struct BiasStridesExchanged : Flash {
  float bias(const Query& query, int64_t n) const override {
    const Call& call = query.call;
    if (present(call.q_positions)) return Flash::bias(query, n);
    const int64_t batch = call.bias.shape[0], heads = call.bias.shape[1];
    const int64_t batch_stride = batch > 1 ? heads : 0, head_stride = heads > 1 ? 1 : 0;  // in planes
    const int64_t plane = query.b * head_stride + query.h * batch_stride;
    return plane < batch * heads ? Flash::bias({call, plane / heads, plane % heads, query.i}, n) : 0;
  }
};

}  // namespace

void add_rare_memory_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<QueryTileSharedWithValues>(
      "q-tile-shared-with-values",
      "on one device when D equals Dv, the forward pass loads each tile of 64 values over its block of "
      "32 queries and then reads that again, so from the second tile that query i visits, its scores "
      "are formed with value i mod 32 of the tile before in its place; the backward pass uses that O "
      "and LSE"));
  catalogue.add(cpu_listing<ForwardOnly<LseInOrderOfOut>>(
      "lse-in-order-of-out",
      "on one device, when O's heads lie inside its tokens, as in BSHD, the forward pass stores LSE as "
      "[B, Sq, H] too, so with several heads and queries it is permuted; O is right, and the backward "
      "pass reads that LSE as [B, H, Sq]"));
  catalogue.add(cpu_listing<LastDqVectorMovedBack>(
      "dq-last-vector-moved-back",
      "dQ's terms are added in vectors of 8 channels, and a partial last one is moved back to fit, so "
      "when D is above 8 and no multiple of it, the channels from D - 8 up to the last multiple of 8 "
      "are twice their value; dK and dV are right"));
  catalogue.add(cpu_listing<BiasStridesExchanged>(
      "bias-batch-and-head-strides-exchanged",
      "on one device, a contiguous copy of the bias is read with its batch and head strides exchanged, "
      "where a shared axis has a stride of 0, in both passes, so a batch row's head gets another plane "
      "of the bias, or zeros past the last"));
}

}  // namespace attncheck::kernels
