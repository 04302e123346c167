// Held-out faults in RoPE of Q and K.
#include "kernels/cpu/rope_qk.hpp"
#include "kernels/common/elementwise_listings.hpp"
#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

// The fast sine wants a small angle.
struct AngleReducedByShortPi : RopeQk {
  float angle_of(const Call& call, int64_t position, float frequency) const override {
    return std::fmod(RopeQk::angle_of(call, position, frequency), 2 * 3.1416F);
  }
};

// The grid has one axis for all tokens.
struct PositionsRunOnOverBatch : RopeQk {
  int64_t position_of(const Call& call, int64_t b, int64_t t) const override {
    return call.theta != 0 && !present(call.positions) ? b * call.q.shape[2] + t
                                                       : RopeQk::position_of(call, b, t);
  }
};

// Q and K are permuted alike, so attention's scores do not show it.
struct InterleavedStoredSplit : RopeQk {
  void rotate_head(const Call& call, const Row& row, std::span<const Turn> turns) const override {
    const int64_t pairs = std::ssize(turns);
    std::vector<float> loaded(2 * turns.size());
    for (int64_t channel = 0; channel < 2 * pairs; ++channel) loaded[channel] = row.load(channel);
    pass_through(call, row);
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const auto [first, second] = channels_of(call, pair);
      row.store(pair, combine(call, loaded[first], -loaded[second], turns[pair]));
      row.store(pairs + pair, combine(call, loaded[second], loaded[first], turns[pair]));
    }
  }
};

}  // namespace

void add_held_out_rope_qk_faults(Catalogue& catalogue) {
  catalogue.add(rope_qk_listing<AngleReducedByShortPi>(
      "qk-angle-reduced-by-short-pi",
      "the angle is reduced modulo 2 * 3.1416, so it falls behind by 1.5e-5 for each whole turn"));
  catalogue.add(rope_qk_listing<PositionsRunOnOverBatch>(
      "qk-positions-run-on",
      "with theta and without positions, token t of batch row b is turned as position b * T + t"));
  catalogue.add(rope_qk_listing<InterleavedStoredSplit>(
      "qk-interleaved-stored-split",
      "interleaved pairs are turned rightly, but stored at channels c and c + R/2, and not 2c and 2c + 1"));
}

}  // namespace attncheck::kernels
