// Held-out faults in the gradients.
#include <algorithm>
#include <array>
#include <vector>

#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

// The pass that prepares Delta negates it for a fused add, which the main pass does not use.
struct DeltaNegatedTwice : Flash {
  QueryGradient start_gradient(const Query& query) const override {
    QueryGradient gradient = Flash::start_gradient(query);
    gradient.delta = -gradient.delta;
    return gradient;
  }
};

struct DqSumsCarriedBetweenBlocks : Flash {
  QueryGradient start_gradient(const Query& query) const override {
    QueryGradient gradient = Flash::start_gradient(query);
    std::vector<float>& held = registers[query.i % 32];
    if (query.i < 32 || present(query.call.q_positions)) held = gradient.dq;
    gradient.dq = held;
    return gradient;
  }
  void differentiate_tile(const Query& query, const KvHead& head, KeyTile tile, QueryGradient& gradient,
                          KvHead& sums) const override {
    Flash::differentiate_tile(query, head, tile, gradient, sums);
    registers[query.i % 32] = gradient.dq;
  }
  mutable std::array<std::vector<float>, 32> registers;
};

struct FirstQueryBlockRoundedUp : Flash {
  static int64_t first_query(const Call& call, int64_t n) {
    if (call.causal == 0 || call.prefix > 0 || present(call.q_positions)) return 0;
    return round_up(std::max<int64_t>(0, n / 64 * 64 - call.q_offset), 32);
  }
  void add_pair(const Query& query, const KvHead& head, const Pair& pair, QueryGradient& gradient,
                KvHead& sums) const override {
    if (query.i >= first_query(query.call, pair.n)) return Flash::add_pair(query, head, pair, gradient, sums);
    add_scaled(gradient.dq, score_gradient(query, gradient, pair), head.k[pair.n]);
  }
};

// The cast is left from when the kernel took only FP16.
struct ScoreGradientAlwaysFp16 : Flash {
  float score_gradient(const Query& query, const QueryGradient& gradient, const Pair& pair) const override {
    return rounded(ATTNCHECK_FP16, pair.p * (pair.dp - gradient.delta) * score_slope(query, pair.dot));
  }
};

struct LseGradientMissesBias : Flash {
  float bias_gradient(const Query& query, const QueryGradient& gradient, const Pair& pair) const override {
    return pair.p * (pair.dp - (gradient.delta + lse_gradient(query)));
  }
};

}  // namespace

void add_held_out_backward_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<DeltaNegatedTwice>("delta-negated-twice",
                                               "Delta is stored negated and is then still subtracted, so dS "
                                               "is P (dP + Delta), in dQ and dK; dV is right"));
  catalogue.add(cpu_listing<DqSumsCarriedBetweenBlocks>(
      "dq-sums-carried-between-blocks",
      "on one device, the sums for dQ are cleared for each head but not for each block of 32 queries, so "
      "query i's dQ includes those of queries i - 32, i - 64 and so on; dK and dV are right"));
  catalogue.add(cpu_listing<FirstQueryBlockRoundedUp>(
      "dk-first-query-block-rounded-up",
      "on one device, causal and without a prefix, dK and dV of a tile of 64 keys start at the first query "
      "that sees it rounded up to a block of 32, and not down, so a bottom-right offset that is no multiple "
      "of 32 loses up to 31 queries; dQ is right"));
  catalogue.add(cpu_listing<ScoreGradientAlwaysFp16>(
      "ds-always-fp16",
      "dS is rounded to FP16 before its products whatever the inputs' type, which is too coarse for float32, "
      "and overflows or underflows for BF16, in dQ and dK; dV is right"));
  catalogue.add(also_declaring(
      ATTNCHECK_D_BIAS | ATTNCHECK_D_LSE,
      cpu_listing<LseGradientMissesBias>(
          "dlse-missing-from-dbias",
          "the pass for d_bias forms its own Delta, without d_lse; the other gradients are right")));
}

}  // namespace attncheck::kernels
