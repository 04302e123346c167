// Held-out faults in RoPE.
#include <algorithm>
#include <bit>

#include "kernels/common/elementwise_listings.hpp"
#include "kernels/cpu/rope_qk.hpp"
#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

// The call's number of tokens is taken for the length of the context.
struct TablesCutToTokenCount : RopeQk {
  int64_t position_of(const Call& call, int64_t b, int64_t t) const override {
    const int64_t position = RopeQk::position_of(call, b, t);
    return call.theta == 0 ? std::min(position, call.q.shape[2] - 1) : position;
  }
};

struct FrequencySteppedBeforeUse : RopeQk {
  float frequency_of(const Call& call, int64_t pair) const override {
    return RopeQk::frequency_of(call, pair + 1);
  }
};

// Out of place the copies store the same values, which hides the mistake.
struct LastTokenFillsBlock : RopeQk {
  int64_t position_of(const Call& call, int64_t b, int64_t t) const override {
    const int64_t tokens = call.q.shape[2];
    copies = t == tokens - 1 ? round_up(tokens, 4) - t : 1;
    return RopeQk::position_of(call, b, t);
  }
  void rotate_head(const Call& call, const Row& row, std::span<const Turn> turns) const override {
    for (int64_t copy = 0; copy < copies; ++copy) RopeQk::rotate_head(call, row, turns);
  }
  mutable int64_t copies = 1;
};

struct LastVectorTurnedWhole : RopeQk {
  void rotate(const Call& call, float direction) const override {
    rotary_dim = call.rotary_dim;
    Call own = call;
    if (call.theta != 0 && call.pairing == ATTNCHECK_PAIRING_INTERLEAVED)
      own.rotary_dim = std::min(call.q.shape[3] / 2 * 2, round_up(call.rotary_dim, 8));
    RopeQk::rotate(own, direction);
  }
  float frequency_of(const Call& call, int64_t pair) const override {
    Call given = call;
    given.rotary_dim = rotary_dim;
    return RopeQk::frequency_of(given, pair);
  }
  mutable int64_t rotary_dim = 0;
};

struct RotationTruncated : Rope {
  float combine(const attncheck_rope& call, float own, float partner, Turn turn) const override {
    const float sum = Rope::combine(call, own, partner, turn);
    const int dropped = call.x.dtype == ATTNCHECK_BF16 ? 16 : 0;
    return std::bit_cast<float>(std::bit_cast<uint32_t>(sum) >> dropped << dropped);
  }
};

}  // namespace

void add_held_out_rope_faults(Catalogue& catalogue) {
  catalogue.add(rope_qk_listing<TablesCutToTokenCount>(
      "qk-tables-cut-to-token-count",
      "with positions, the tables are cut to their first T rows before they are indexed, and the index is "
      "clamped, so positions from T on are turned as T - 1, in both passes"));
  catalogue.add(rope_qk_listing<FrequencySteppedBeforeUse>(
      "qk-frequency-stepped-before-use",
      "with theta, the running frequency is multiplied by theta^(-2/R) before it is used and not after, so "
      "pair c gets the frequency of pair c + 1, in both passes"));
  catalogue.add(rope_qk_listing<LastTokenFillsBlock>(
      "qk-last-token-fills-block",
      "in place, the spare rows of the last block of 4 tokens are clamped to the last token and not masked, "
      "so unless T is a multiple of 4 that token is turned 2 to 4 times, in both passes"));
  catalogue.add(rope_qk_listing<LastVectorTurnedWhole>(
      "qk-last-vector-turned-whole",
      "with theta and interleaved pairs, rotary_dim is tested once for each vector of 8 channels, so in a "
      "partial rotation the channels from R up to the next multiple of 8 are turned too, in both passes"));
  catalogue.add(cpu_listing<RotationTruncated>(
      "rope-result-truncated",
      "a BF16 result is made by dropping the low 16 bits of the float32 sum, and not by rounding it"));
}

}  // namespace attncheck::kernels
