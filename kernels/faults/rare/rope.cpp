// Held-out faults in RoPE.
#include <bit>
#include <cmath>
#include <vector>

#include "kernels/common/elementwise_listings.hpp"
#include "kernels/cpu/rope_qk.hpp"
#include "kernels/faults/rare/rare.hpp"

namespace attncheck::kernels {
namespace {

// A square root is cheaper than a second range reduction.
struct CosineFromSine : RopeQk {
  void rotate_head(const Call& call, const Row& row, std::span<const Turn> turns) const override {
    if (call.theta == 0) return RopeQk::rotate_head(call, row, turns);
    std::vector<Turn> own(turns.begin(), turns.end());
    for (Turn& turn : own) turn.cos = std::sqrt(1 - turn.sin * turn.sin);
    RopeQk::rotate_head(call, row, own);
  }
};

// The block's width is the compile-time constant at hand.
struct ExponentOverPaddedWidth : RopeQk {
  float frequency_of(const Call& call, int64_t pair) const override {
    Call own = call;
    own.rotary_dim = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(call.rotary_dim)));
    return RopeQk::frequency_of(own, pair);
  }
};

// The copy starts where the loop over the pairs ended.
struct TailCopyStartsAtPairCount : RopeQk {
  void rotate_head(const Call& call, const Row& row, std::span<const Turn> turns) const override {
    for (int64_t pair = 0; pair < std::ssize(turns); ++pair)
      rotate_pair(call, row, channels_of(call, pair), turns[pair]);
    if (call.rotary_dim == call.q.shape[3]) return;
    Call own = call;
    own.rotary_dim = std::ssize(turns);
    pass_through(own, row);
  }
};

struct TurnAddedToCopy : RopeQk {
  void rotate_pair(const Call& call, const Row& row, Channels channels, Turn turn) const override {
    if (call.in_place != 0 || call.rotary_dim == call.q.shape[3])
      return RopeQk::rotate_pair(call, row, channels, turn);
    const float first = row.load(channels.first), second = row.load(channels.second);
    row.store(channels.first, first + combine(call, first, -second, turn));
    row.store(channels.second, second + combine(call, second, first, turn));
  }
};

// The forward pass is a clone and an assignment to a slice, and the clone's gradient is not zeroed there.
struct GradientAddedToCopy : TurnAddedToCopy {
  void forward(const Call& call, attncheck_context& context) const override {
    RopeQk().forward(call, context);
  }
};

// A warp covers 64 channels in a step, but the loop counts pairs.
struct PairLoopStepsByChannels : Rope {
  void rotate_row(const attncheck_rope& call, int64_t b, int64_t h, int64_t t) const override {
    const int64_t from = row_start(call.x, b, h, t), to = row_start(call.out, b, h, t);
    for (int64_t lane = 0; lane < 32; ++lane) {
      for (int64_t pair = lane; pair < call.cos.shape[3]; pair += 64) {
        const auto [first, second] = channels_of(call, pair);
        const Turn turn = load_turn(call, b, h, t, pair);
        const float x_first = load_element(call.x, from + first * call.x.stride[3]);
        const float x_second = load_element(call.x, from + second * call.x.stride[3]);
        store_element(call.out, to + first * call.out.stride[3], combine(call, x_first, -x_second, turn));
        store_element(call.out, to + second * call.out.stride[3], combine(call, x_second, x_first, turn));
      }
    }
  }
};

}  // namespace

void add_rare_rope_faults(Catalogue& catalogue) {
  catalogue.add(rope_qk_listing<CosineFromSine>(
      "qk-cosine-from-sine",
      "with theta, the cosine is taken as sqrt(1 - sin^2), so a negative one loses its sign and a small "
      "one its digits, in both passes; the sines and tables are right"));
  catalogue.add(rope_qk_listing<ExponentOverPaddedWidth>(
      "qk-exponent-over-padded-width",
      "with theta, the exponent 2c / R has R rounded up to a power of two, so unless it is one, all "
      "pairs but the first turn too fast, in both passes; the partners are right"));
  catalogue.add(rope_qk_listing<TailCopyStartsAtPairCount>(
      "qk-tail-copy-starts-at-pair-count",
      "out of place, a partial rotation copies the unturned channels last, and from R/2 on and not from "
      "R, so channels R/2 to R - 1 hold their inputs, in both passes"));
  catalogue.add(rope_qk_listing<GradientAddedToCopy>(
      "qk-gradient-added-to-copy",
      "out of place, the backward pass of a partial rotation copies the whole incoming gradient and "
      "adds the turned channels to that, so the first R channels of dQ and dK also hold the unturned "
      "gradient; the forward pass is right"));
  catalogue.add(cpu_listing<PairLoopStepsByChannels>(
      "rope-pair-loop-steps-by-channels",
      "32 lanes loop over a head's pairs in steps of 64 and not 32, so above a head dim of 64 the last "
      "32 of every 64 pairs are not written"));
}

}  // namespace attncheck::kernels
