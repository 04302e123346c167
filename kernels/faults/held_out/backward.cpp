// Held-out faults in the backward pass.
#include <algorithm>
#include <utility>

#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

// The shared instantiation takes its arguments in another order.
struct KeyGradientsExchanged : Launcher {
  Call arguments(Call call) const override {
    if (call.k.shape[3] == call.v.shape[3]) std::swap(call.dk, call.dv);
    return call;
  }
};

// The two share a buffer.
struct ScoreGradientOverwritesP : Flash {
  void add_pair(const Query& query, const KvHead& head, const Pair& pair, QueryGradient& gradient,
                KvHead& sums) const override {
    const float ds = score_gradient(query, gradient, pair);
    add_scaled(gradient.dq, ds, head.k[pair.n]);
    add_scaled(sums.k[pair.n], ds, query.q);
    add_scaled(sums.v[pair.n], ds, gradient.d_out);
  }
};

// Seen from a key, the window's sides trade places.
struct KeyLoopWindowNotMirrored : Flash {
  void differentiate_tile(const Query& query, const KvHead& head, KeyTile tile, QueryGradient& gradient,
                          KvHead& sums) const override {
    const Call& call = query.call;
    const int64_t first = query.position - query.i % query_tile(), last = first + query_tile() - 1;
    const bool is_before = call.window_left >= 0 && last < tile.first - call.window_left;
    const bool is_after = call.window_right >= 0 && first >= tile.end + call.window_right;
    is_visited = present(call.kv_positions) || !(is_before || is_after);
    Flash::differentiate_tile(query, head, tile, gradient, sums);
  }
  void add_pair(const Query& query, const KvHead& head, const Pair& pair, QueryGradient& gradient,
                KvHead& sums) const override {
    if (is_visited) return Flash::add_pair(query, head, pair, gradient, sums);
    add_scaled(gradient.dq, score_gradient(query, gradient, pair), head.k[pair.n]);
  }
  mutable bool is_visited = true;
};

// The scores read a transposed K through a pointer of their own.
struct QueryGradientFromFirstTile : Flash {
  void add_pair(const Query& query, const KvHead& head, const Pair& pair, QueryGradient& gradient,
                KvHead& sums) const override {
    const float ds = score_gradient(query, gradient, pair);
    add_scaled(gradient.dq, ds, head.k[pair.n % key_tile()]);
    add_scaled(sums.k[pair.n], ds, query.q);
    add_scaled(sums.v[pair.n], as_operand(query.call, pair.p), gradient.d_out);
  }
};

// The kernel expects the padded rows that its vector stores need. Stores past a head's end are dropped.
struct BiasGradientRowsAligned : Flash {
  void store_bias_row(const Query& query, std::span<const float> sums) const override {
    const attncheck_tensor& to = query.call.d_bias;
    const int64_t head = row_start(to, query.b, query.h, 0), first = query.i * round_up(to.shape[3], 8);
    const int64_t count = std::min(to.shape[3], to.shape[2] * to.shape[3] - first);
    for (int64_t n = 0; n < count; ++n) store_element(to, head + first + n, sums[n]);
  }
};

}  // namespace

void add_held_out_backward_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<BackwardOnly<KeyGradientsExchanged>>(
      "dk-and-dv-exchanged",
      "when D equals Dv, the backward pass is given dK's tensor for dV, and dV's for dK; dQ is right"));
  catalogue.add(
      cpu_listing<ScoreGradientOverwritesP>("ds-overwrites-p",
                                            "dS is stored over P before dV's product reads it, so dV is "
                                            "summed from dS, with the scale in it; dQ and dK are right"));
  catalogue.add(cpu_listing<KeyLoopWindowNotMirrored>(
      "dk-loop-window-not-mirrored",
      "on one device, dK and dV of a tile of 64 keys visit the blocks of 32 queries from left before it to "
      "right after it, and not from right before to left after, so a window with unequal sides loses "
      "queries; dQ is right"));
  catalogue.add(
      cpu_listing<QueryGradientFromFirstTile>("dq-from-first-tile-of-k",
                                              "dQ's product does not advance its pointer to K, so key n's dS "
                                              "meets key n mod 64; dK and dV are right"));
  catalogue.add(also_declaring(
      ATTNCHECK_D_BIAS,
      cpu_listing<BiasGradientRowsAligned>(
          "dbias-rows-aligned-to-8",
          "d_bias's rows are stored kv_len rounded up to 8 apart within a head, so unless kv_len is a "
          "multiple of 8 all but the first are misplaced; the other gradients are right")));
}

}  // namespace attncheck::kernels
