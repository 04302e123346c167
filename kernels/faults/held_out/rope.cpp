// Held-out faults in RoPE.
#include <cmath>
#include <utility>

#include "kernels/common/elementwise_listings.hpp"
#include "kernels/cpu/rope_qk.hpp"
#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

struct ExponentByIntegerDivision : RopeQk {
  float frequency_of(const Call& call, int64_t pair) const override {
    const int64_t exponent = 2 * pair / call.rotary_dim;
    return 1 / std::pow(static_cast<float>(call.theta), static_cast<float>(exponent));
  }
};

// Libraries differ in which of the two comes first.
struct TablesExchanged : RopeQk {
  void rotate(const Call& call, float direction) const override {
    Call own = call;
    std::swap(own.cos, own.sin);
    RopeQk::rotate(own, direction);
  }
};

// With tables, their width would give it.
struct GradientLosesRotaryDim : RopeQk {
  void backward(const Call& call, attncheck_context& context) const override {
    Call own = call;
    if (call.theta != 0) own.rotary_dim = call.q.shape[3] / 2 * 2;
    RopeQk::backward(own, context);
  }
};

// A server's kernel knows only a flat list of tokens.
struct BatchFoldedIntoTokens : RopeQk {
  void forward(const Call& call, attncheck_context& context) const override {
    Call own = call;
    for (const auto& [in, out] : {std::pair{&own.q, &own.q_out}, {&own.k, &own.k_out}}) {
      const int64_t folded = in->shape[2] * in->stride[2];
      if (in->stride[2] <= in->stride[1] || in->stride[0] <= folded) continue;
      in->stride[0] = folded;
      if (call.in_place != 0) out->stride[0] = folded;
    }
    RopeQk::forward(own, context);
  }
};

// rotate_half is applied before x is viewed as heads.
struct HalvesOfWholeToken : Rope {
  void rotate_row(const attncheck_rope& call, int64_t b, int64_t h, int64_t t) const override {
    if (call.pairing == ATTNCHECK_PAIRING_INTERLEAVED) return Rope::rotate_row(call, b, h, t);
    const int64_t width = call.x.shape[3], half = call.x.shape[1] * width / 2;
    const auto load = [&](int64_t flat) {
      return load_element(call.x, row_start(call.x, b, flat / width, t) + flat % width * call.x.stride[3]);
    };
    for (int64_t c = 0; c < width; ++c) {
      const int64_t flat = h * width + c;
      const float partner = flat < half ? -load(flat + half) : load(flat - half);
      store_element(call.out, row_start(call.out, b, h, t) + c * call.out.stride[3],
                    combine(call, load(flat), partner, load_turn(call, b, h, t, c % (width / 2))));
    }
  }
};

}  // namespace

void add_held_out_rope_faults(Catalogue& catalogue) {
  catalogue.add(rope_qk_listing<ExponentByIntegerDivision>(
      "qk-exponent-by-integer-division",
      "with theta, the exponent 2c / R is an integer division and so always 0, which gives every pair a "
      "frequency of 1, in both passes"));
  catalogue.add(rope_qk_listing<TablesExchanged>(
      "qk-tables-exchanged",
      "the kernel is given the table of sines for that of cosines, and the reverse, in both passes; "
      "theta is right"));
  catalogue.add(rope_qk_listing<GradientLosesRotaryDim>(
      "qk-gradient-loses-rotary-dim",
      "with theta, the backward pass is not given rotary_dim, so after a partial rotation it turns back "
      "the whole head, with the whole head's pairs and frequencies; the forward pass is right"));
  catalogue.add(rope_qk_listing<BatchFoldedIntoTokens>(
      "qk-batch-folded-into-tokens",
      "when the tokens of Q or K lie outside its heads, the forward pass takes its batch rows to be T "
      "tokens apart even if they are further, as in a slice of longer sequences, so all but the first "
      "are read from the wrong place, and in place are written there"));
  catalogue.add(cpu_listing<HalvesOfWholeToken>(
      "rope-halves-of-whole-token",
      "with split pairs, a channel's partner and its sign come from the halves of the token's H * D "
      "channels, and not of its head's D, so with several heads the partner is in another head; the "
      "angles are right"));
}

}  // namespace attncheck::kernels
