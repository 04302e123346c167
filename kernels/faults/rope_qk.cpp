// Wrong channels, heads and gradients in RoPE on Q and K.
#include "kernels/cpu/rope_qk.hpp"
#include <cmath>
#include <utility>

#include <algorithm>
#include <bit>

#include "kernels/common/elementwise_listings.hpp"
#include "kernels/common/views.hpp"
#include "kernels/faults/faults.hpp"

namespace attncheck::kernels {
namespace {

// Partial rotation.

struct PartnerAtHalfTheHead : RopeQk {
  void rotate_pair(const Call& call, const Row& row, Channels channels, Turn turn) const override {
    if (call.pairing == ATTNCHECK_PAIRING_INTERLEAVED) return RopeQk::rotate_pair(call, row, channels, turn);
    const float first = row.load(channels.first), second = row.load(channels.second);
    row.store(channels.first, combine(call, first, -row.load(channels.first + call.q.shape[3] / 2), turn));
    row.store(channels.second, combine(call, second, first, turn));
  }
};

struct TailNotCopied : RopeQk {
  void pass_through(const Call& /*call*/, const Row& /*row*/) const override {}
};

struct TailTurnedByZero : RopeQk {
  void pass_through(const Call& call, const Row& row) const override {
    for (int64_t channel = call.rotary_dim; channel + 1 < call.q.shape[3]; channel += 2)
      rotate_pair(call, row, {channel, channel + 1}, {1, 0});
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

// Q and K, and in place.

struct KWithStridesOfQ : RopeQk {
  void rotate(const Call& call, float direction) const override {
    Call shared = call;
    shared.k.stride[2] = call.q.stride[2];
    RopeQk::rotate(shared, direction);
  }
};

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

struct KRotatedForEachQueryHead : RopeQk {
  void rotate_head(const Call& call, const Row& row, std::span<const Turn> turns) const override {
    const int64_t group = &row.in == &call.k ? call.q.shape[1] / call.k.shape[1] : 1;
    for (int64_t n = 0; n < group; ++n) RopeQk::rotate_head(call, row, turns);
  }
};

struct AllHeadsOfQkvRotated : RopeQk {
  void forward(const Call& call, attncheck_context& context) const override {
    Call whole = call;
    const int64_t heads = call.q.shape[1] + 2 * call.k.shape[1];
    if (call.in_place != 0 && present(call.k) && call.k.data == slice(call.q, 1, call.q.shape[1], 0).data &&
        call.q.stride[2] == heads * call.q.shape[3])
      whole.k.shape[1] = whole.k_out.shape[1] = 2 * call.k.shape[1];
    RopeQk::forward(whole, context);
  }
};

struct FirstChannelReadAgain : RopeQk {
  void rotate_pair(const Call& call, const Row& row, Channels channels, Turn turn) const override {
    row.store(channels.first, combine(call, row.load(channels.first), -row.load(channels.second), turn));
    row.store(channels.second, combine(call, row.load(channels.second), row.load(channels.first), turn));
  }
};

struct EagerFused : RopeQk {
  float combine(const Call& call, float own, float partner, Turn turn) const override {
    if (call.rounding == ATTNCHECK_ROUNDING_EAGER) return std::fma(partner, turn.sin, own * turn.cos);
    return RopeQk::combine(call, own, partner, turn);
  }
};

// Gradients.

struct GradientTurnsForward : RopeQk {
  void backward(const Call& call, attncheck_context& /*context*/) const override {
    rotate(on_gradients(call), 1);
  }
};

struct GradientAlwaysSplit : RopeQk {
  void backward(const Call& call, attncheck_context& context) const override {
    Call split = call;
    split.pairing = ATTNCHECK_PAIRING_SPLIT;
    RopeQk::backward(split, context);
  }
};

struct GradientOfTailIsZero : RopeQk {
  void pass_through(const Call& call, const Row& row) const override {
    if (call.q_out.data != call.dq.data) return RopeQk::pass_through(call, row);
    for (int64_t channel = call.rotary_dim; channel < call.q.shape[3]; ++channel) row.store(channel, 0);
  }
};

struct DkNotTurnedBack : RopeQk {
  void rotate_pair(const Call& call, const Row& row, Channels channels, Turn turn) const override {
    const bool is_dk = &row.out == &call.k_out && present(call.dk) && call.k_out.data == call.dk.data;
    RopeQk::rotate_pair(call, row, channels, is_dk ? Turn{1, 0} : turn);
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

struct TailCopiedFromStart : RopeQk {
  void pass_through(const Call& call, const Row& row) const override {
    for (int64_t c = 0; c < call.q.shape[3] - call.rotary_dim && call.in_place == 0; ++c)
      row.store(call.rotary_dim + c, row.load(c));
  }
  void backward(const Call& call, attncheck_context& context) const override {
    RopeQk().backward(call, context);
  }
};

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

// The cache is built in the type that the first model had.
struct TurnsKeptInBf16 : RopeQk {
  void rotate_pair(const Call& call, const Row& row, Channels channels, Turn turn) const override {
    if (call.theta != 0) turn = {rounded(ATTNCHECK_BF16, turn.cos), rounded(ATTNCHECK_BF16, turn.sin)};
    RopeQk::rotate_pair(call, row, channels, turn);
  }
};

}  // namespace

void add_rope_qk_faults(Catalogue& catalogue) {
  catalogue.add(rope_qk_listing<PartnerAtHalfTheHead>(
      "qk-partner-at-half-head", "a partial rotation finds a partner at D/2, and not at R/2"));
  catalogue.add(
      rope_qk_listing<TailNotCopied>("qk-tail-not-copied", "channels past rotary_dim are not written"));
  catalogue.add(rope_qk_listing<TailTurnedByZero>(
      "qk-tail-turned-by-zero", "channels past rotary_dim are turned by an angle of 0, which loses -0"));
  catalogue.add(rope_qk_listing<LastChannelsRotated>(
      "qk-last-channels-rotated",
      "a partial rotation turns the last rotary_dim channels, and not the first"));
  catalogue.add(rope_qk_listing<KWithStridesOfQ>("qk-k-with-q-stride", "K is read with Q's token stride"));
  catalogue.add(rope_qk_listing<HeadsTakenAsAdjacent>(
      "qk-heads-taken-as-adjacent",
      "a token's heads of Q are taken to be D apart, though Q is a slice of wider heads"));
  catalogue.add(rope_qk_listing<HeadsInFours>(
      "qk-heads-in-fours",
      "with more than 4 heads, those after the last whole 4 are neither rotated nor written"));
  catalogue.add(rope_qk_listing<KRotatedForEachQueryHead>(
      "qk-k-for-each-head", "each query head rotates its K, which adds up in place"));
  catalogue.add(
      rope_qk_listing<AllHeadsOfQkvRotated>("qk-v-rotated", "a fast path for one QKV tensor rotates V too"));
  catalogue.add(rope_qk_listing<FirstChannelReadAgain>(
      "qk-in-place-rereads", "in place, the first channel is read again after it is written"));
  catalogue.add(
      rope_qk_listing<EagerFused>("qk-eager-fused", "it rounds once where it claims PyTorch's eager order"));
  catalogue.add(rope_qk_listing<GradientTurnsForward>("qk-gradient-turns-forward",
                                                      "the backward pass does not negate the sines"));
  catalogue.add(rope_qk_listing<GradientAlwaysSplit>("qk-gradient-always-split",
                                                     "the backward pass is not told of interleaved pairs"));
  catalogue.add(rope_qk_listing<GradientOfTailIsZero>("qk-gradient-tail-zero",
                                                      "channels past rotary_dim get no gradient"));
  catalogue.add(rope_qk_listing<DkNotTurnedBack>(
      "qk-dk-not-turned-back", "the backward pass copies K's gradient without turning it; dQ is right"));
  catalogue.add(rope_qk_listing<InterleavedStoredSplit>(
      "qk-interleaved-stored-split",
      "interleaved pairs are turned rightly, but stored at channels c and c + R/2, and not 2c and 2c + 1"));
  catalogue.add(rope_qk_listing<TailCopiedFromStart>(
      "qk-tail-copied-from-start",
      "out of place, the forward pass fills the channels past rotary_dim from the head's first ones, since "
      "its load lacks their offset"));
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
  catalogue.add(rope_qk_listing<TurnsKeptInBf16>(
      "qk-cos-and-sin-in-bf16",
      "with theta, the cosines and sines of the right float32 angles are rounded to BF16 whatever q's type, "
      "which is too coarse for FP16 and float32, in both passes"));
}

}  // namespace attncheck::kernels
