// Held-out faults in RoPE of Q and K.
#include "kernels/common/elementwise_listings.hpp"
#include "kernels/cpu/rope_qk.hpp"
#include "kernels/faults/held_out.hpp"

namespace attncheck::kernels {
namespace {

// In latent attention, the rotary part of Q is a slice of wider heads.
struct HeadsTakenAsAdjacent : RopeQk {
  void rotate(const Call& call, float direction) const override {
    Call flat = call;
    const int64_t width = call.q.shape[3] * call.q.stride[3];
    if (width < call.q.stride[1] && call.q.stride[1] < call.q.stride[2]) flat.q.stride[1] = width;
    if (call.in_place != 0) flat.q_out = flat.q;
    RopeQk::rotate(flat, direction);
  }
};

struct LastChannelsRotated : RopeQk {
  Channels channels_of(const Call& call, int64_t pair) const override {
    const Channels channels = RopeQk::channels_of(call, pair);
    const int64_t plain = call.q.shape[3] - call.rotary_dim;
    return {plain + channels.first, plain + channels.second};
  }
  void pass_through(const Call& call, const Row& row) const override {
    for (int64_t channel = 0; channel < call.q.shape[3] - call.rotary_dim; ++channel)
      row.store(channel, row.load(channel));
  }
};

// A warp takes four heads, and the grid is rounded down.
struct HeadsInFours : RopeQk {
  void rotate(const Call& call, float direction) const override {
    Call covered = call;
    for (attncheck_tensor* in : {&covered.q, &covered.k}) {
      if (in->shape[1] > 4) in->shape[1] -= in->shape[1] % 4;
    }
    RopeQk::rotate(covered, direction);
  }
};

struct PositionsTokenMajor : RopeQk {
  int64_t position_of(const Call& call, int64_t b, int64_t t) const override {
    return present(call.positions) ? RopeQk::position_of(call, 0, t * call.q.shape[0] + b) : t;
  }
};

// The exponents are linspace(0, 1, R / 2), with its end point.
struct ExponentsReachOne : RopeQk {
  float frequency_of(const Call& call, int64_t pair) const override {
    Call shorter = call;
    if (call.rotary_dim > 2) shorter.rotary_dim -= 2;
    return RopeQk::frequency_of(shorter, pair);
  }
};

struct DkNotTurnedBack : RopeQk {
  void rotate_pair(const Call& call, const Row& row, Channels channels, Turn turn) const override {
    const bool is_dk = &row.out == &call.k_out && present(call.dk) && call.k_out.data == call.dk.data;
    RopeQk::rotate_pair(call, row, channels, is_dk ? Turn{1, 0} : turn);
  }
};

}  // namespace

void add_held_out_rope_qk_faults(Catalogue& catalogue) {
  catalogue.add(rope_qk_listing<HeadsTakenAsAdjacent>(
      "qk-heads-taken-as-adjacent",
      "a token's heads of Q are taken to be D apart, though Q is a slice of wider heads"));
  catalogue.add(rope_qk_listing<LastChannelsRotated>(
      "qk-last-channels-rotated",
      "a partial rotation turns the last rotary_dim channels, and not the first"));
  catalogue.add(rope_qk_listing<HeadsInFours>(
      "qk-heads-in-fours",
      "with more than 4 heads, those after the last whole 4 are neither rotated nor written"));
  catalogue.add(rope_qk_listing<PositionsTokenMajor>("qk-positions-token-major",
                                                     "positions of [B, T] are read as [T, B]"));
  catalogue.add(rope_qk_listing<ExponentsReachOne>(
      "qk-exponents-reach-one", "pair c's frequency is theta^(-2c/(R - 2)), and not theta^(-2c/R)"));
  catalogue.add(rope_qk_listing<DkNotTurnedBack>(
      "qk-dk-not-turned-back", "the backward pass copies K's gradient without turning it; dQ is right"));
}

}  // namespace attncheck::kernels
