// Held-out faults in RoPE.
#include "kernels/common/elementwise_listings.hpp"
#include "kernels/cpu/rope_qk.hpp"
#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

struct FrequenciesNotInverted : RopeQk {
  float frequency_of(const Call& call, int64_t pair) const override {
    return std::pow(static_cast<float>(call.theta),
                    static_cast<float>(2 * pair) / static_cast<float>(call.rotary_dim));
  }
};

struct TailCopiedFromStart : RopeQk {
  void pass_through(const Call& call, const Row& row) const override {
    for (int64_t c = 0; c < call.q.shape[3] - call.rotary_dim && call.in_place == 0; ++c)
      row.store(call.rotary_dim + c, row.load(c));
  }
  void backward(const Call& call, attncheck_context& context) const override {
    RopeQk().backward(call, context);
  }
};

// That is right for interleaved pairs, whose two channels are adjacent.
struct AngleSharedByTwoPairs : Rope {
  Turn load_turn(const attncheck_rope& call, int64_t b, int64_t h, int64_t t, int64_t pair) const override {
    return Rope::load_turn(call, b, h, t,
                           call.pairing == ATTNCHECK_PAIRING_INTERLEAVED ? pair : pair - pair % 2);
  }
};

}  // namespace

void add_held_out_rope_faults(Catalogue& catalogue) {
  catalogue.add(
      rope_qk_listing<FrequenciesNotInverted>("qk-frequencies-not-inverted",
                                              "with theta, pair c's frequency is theta^(2c/R), without the "
                                              "reciprocal, so all but the first are too high"));
  catalogue.add(rope_qk_listing<TailCopiedFromStart>(
      "qk-tail-copied-from-start",
      "out of place, the forward pass fills the channels past rotary_dim from the head's first ones, since "
      "its load lacks their offset"));
  catalogue.add(cpu_listing<AngleSharedByTwoPairs>(
      "rope-angle-shared-by-two-pairs",
      "with split pairs, two adjacent channels are turned as one vector by a single cos and sin, so each odd "
      "pair gets the angle of the pair before"));
}

}  // namespace attncheck::kernels
