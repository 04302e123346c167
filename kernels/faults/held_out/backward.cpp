// Held-out faults in the gradients.
#include <algorithm>
#include <vector>

#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

// The derivative is taken from the registers of the scores, which the mask has already overwritten.
struct SoftcapSlopeAfterMasking : Flash {
  void differentiate_tile(const Query& query, const KvHead& head, KeyTile tile, QueryGradient& gradient,
                          KvHead& sums) const override {
    Flash::differentiate_tile(query, head, tile, gradient, sums);
    if (query.call.softcap == 0) return;
    for (int64_t n = tile.first; n < tile.end; ++n) {
      if (sees(query, n)) continue;
      const float capped = hidden_score() / query.call.softcap;
      const float ds = exponential(hidden_score()) * (1 - capped * capped);
      add_scaled(gradient.dq, ds, head.k[n]);
      add_scaled(sums.k[n], ds, query.q);
    }
  }
};

// One masked step is enough only for square tiles on an aligned diagonal.
struct OneMaskedQueryBlock : Flash {
  void differentiate_tile(const Query& query, const KvHead& head, KeyTile tile, QueryGradient& gradient,
                          KvHead& sums) const override {
    const Call& call = query.call;
    Flash::differentiate_tile(query, head, tile, gradient, sums);
    if (call.causal == 0 || call.prefix > 0 || present(call.q_positions)) return;
    if (query.i / query_tile() <= std::max<int64_t>(0, tile.first - call.q_offset) / query_tile()) return;
    Call unmasked = call;
    unmasked.causal = 0;
    QueryGradient without_dq = gradient;
    const KeyTile future{std::max(tile.first, query.position + 1), tile.end};
    if (future.first >= future.end) return;
    Flash::differentiate_tile(load_query(unmasked, query.b, query.h, query.i), head, future, without_dq,
                              sums);
  }
};

// The blocks are square, so the shapes fit either way.
struct WeightsNotTransposedForDv : Flash {
  void add_pair(const Query& query, const KvHead& head, const Pair& pair, QueryGradient& gradient,
                KvHead& sums) const override {
    const Call& call = query.call;
    if (present(call.q_positions)) return Flash::add_pair(query, head, pair, gradient, sums);
    const float ds = score_gradient(query, gradient, pair);
    add_scaled(gradient.dq, ds, head.k[pair.n]);
    add_scaled(sums.k[pair.n], ds, query.q);
    const int64_t key = pair.n / 32 * 32 + query.i % 32, row = query.i / 32 * 32 + pair.n % 32;
    if (key >= call.k.shape[2] || row >= call.q.shape[2]) return;
    std::vector<float> d_out(gradient.d_out.size());
    load_row(call.d_out, query.b, query.h, row, d_out);
    add_scaled(sums.v[key], as_operand(call, pair.p), d_out);
  }
};

// The two products share an accumulator to save registers.
struct DpAddedToScores : Flash {
  float score_gradient(const Query& query, const QueryGradient& gradient, const Pair& pair) const override {
    return Flash::score_gradient(query, gradient, {pair.n, pair.dot, pair.p, pair.dot + pair.dp});
  }
};

}  // namespace

void add_held_out_backward_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<SoftcapSlopeAfterMasking>(
      "softcap-slope-after-masking",
      "the softcap's derivative is taken from the scores after masking, so a masked key in a tile of 64 "
      "that a query visits has a dS of 0 times -inf, which makes that query's dQ and that key's dK NaN; "
      "a bias of -inf does no harm, and dV is right"));
  catalogue.add(cpu_listing<OneMaskedQueryBlock>(
      "dk-one-masked-query-block",
      "on one device, causal and without a prefix, dK and dV of a tile of 64 keys apply the causal mask "
      "only to the first block of 32 queries that reaches the tile, so later queries on its diagonal add "
      "terms to their future keys; dQ is right"));
  catalogue.add(cpu_listing<WeightsNotTransposedForDv>(
      "dv-p-not-transposed",
      "on one device, each block of 32 queries by 32 keys of P is not transposed for dV's product, so "
      "the weight of its query r and key c adds the dO of its query c to the dV of its key r; dQ and dK "
      "are right"));
  catalogue.add(cpu_listing<DpAddedToScores>(
      "dp-added-to-scores",
      "dP is summed in the accumulator of q.k, which is not cleared first, so it is dO.v + q.k, in dQ "
      "and dK; dV is right"));
}

}  // namespace attncheck::kernels
