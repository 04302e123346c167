// Held-out faults in the forward pass and its tiles.
#include <algorithm>

#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

struct MaximumUpdatedBeforeFactor : Flash {
  void raise_max(Running& running, float tile_max) const override {
    running.max = std::max(running.max, tile_max);
  }
};

// The level cancels in the end, so this is right until a sum overflows.
struct MaximumFollowsEachTile : Flash {
  void raise_max(Running& running, float tile_max) const override {
    if (tile_max == kMinusInfinity) return;
    const float factor = exponential(running.max - tile_max);
    running.max = tile_max;
    running.sum *= factor;
    for (float& value : running.out) value *= factor;
  }
};

struct BiasPointerNeverAdvanced : Flash {
  float bias(const Query& query, int64_t n) const override {
    return Flash::bias(query, present(query.call.kv_positions) ? n : n % key_tile());
  }
};

// Lane t holds columns 2t and 2t + 1 of an accumulator, but t and t + 4 of a 32-bit operand. In 16 bits the
// two layouts agree.
struct WeightsInAccumulatorLayout : Flash {
  KvHead load_kv_head(const Call& call, int64_t b, int64_t kv_head) const override {
    KvHead head = Flash::load_kv_head(call, b, kv_head);
    if (call.q.dtype != ATTNCHECK_FP32 || present(call.kv_positions)) return head;
    const int64_t keys = call.k.shape[2];
    for (int64_t n = 0; n < keys; ++n) {
      const int64_t met = n / 8 * 8 + n % 8 / 2 + n % 2 * 4;
      std::ranges::fill(head.v[n], 0.0F);
      if (met < keys) load_row(call.v, b, kv_head, met, head.v[n]);
    }
    return head;
  }
};

// The two loops meet exactly only when a block of queries starts on a tile.
struct CausalLoopsOverlap : Flash {
  void accumulate(const Query& query, const KvHead& head, KeyTile tile, std::span<const float> scores,
                  Running& running) const override {
    const Call& call = query.call;
    Flash::accumulate(query, head, tile, scores, running);
    if (call.causal == 0 || present(call.q_positions)) return;
    const int64_t diagonal = query_position(call, query.i / query_tile() * query_tile());
    if (tile.first < diagonal && diagonal < tile.first + key_tile())
      Flash::accumulate(query, head, {tile.first, std::min(tile.end, diagonal)}, scores, running);
  }
};

}  // namespace

void add_held_out_forward_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<MaximumUpdatedBeforeFactor>(
      "maximum-updated-before-factor",
      "the running maximum is updated before the factor exp(old - new) is formed, so that is always 1, "
      "and when a later tile of 64 keys raises the maximum neither O nor the row sum is rescaled; "
      "earlier tiles weigh too much, and LSE is too high"));
  catalogue.add(cpu_listing<MaximumFollowsEachTile>(
      "maximum-follows-each-tile",
      "the running maximum is replaced by that of each tile of 64 keys with a visible key, even a lower "
      "one, so the rescaled O and row sum overflow when a tile's scores are all some 85 or more below an "
      "earlier one's"));
  catalogue.add(cpu_listing<ForwardOnly<BiasPointerNeverAdvanced>>(
      "bias-pointer-never-advanced",
      "on one device, the forward pass does not advance the bias's pointer from one tile of 64 keys to "
      "the next, so key n gets the bias of key n mod 64"));
  catalogue.add(cpu_listing<ForwardOnly<WeightsInAccumulatorLayout>>(
      "p-in-accumulator-layout",
      "on one device in float32, the forward pass feeds P to the product with V in the accumulator's "
      "register layout, so of every eight keys the weights meet values 0, 4, 1, 5, 2, 6, 3 and 7, or "
      "zeros past the last; LSE is right"));
  catalogue.add(cpu_listing<CausalLoopsOverlap>(
      "causal-loops-overlap",
      "on one device, the causal forward pass ends its first loop at the position of the first of a "
      "block of 32 queries, but starts its loop over the diagonal at that position rounded down to a "
      "tile of 64, so the visible keys between the two count twice in O and LSE"));
}

}  // namespace attncheck::kernels
