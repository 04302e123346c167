// Faults in RoPE as language models call it.
#include "kernels/cpu/rope_qk.hpp"

#include <algorithm>

#include "kernels/common/elementwise_listings.hpp"
#include "kernels/common/views.hpp"
#include "kernels/faults/faults.hpp"

namespace attncheck::kernels {
namespace {

// Positions.

struct PositionsIgnoredInPrefill : RopeQk {
  int64_t position_of(const Call& call, int64_t b, int64_t t) const override {
    const bool fits = call.theta != 0 || call.q.shape[2] <= call.cos.shape[1];
    return call.q.shape[2] > 1 && fits ? t : RopeQk::position_of(call, b, t);
  }
};

struct PositionsOfFirstRow : RopeQk {
  int64_t position_of(const Call& call, int64_t /*b*/, int64_t t) const override {
    return RopeQk::position_of(call, 0, t);
  }
};

struct ConsecutiveIfEndsAre : RopeQk {
  int64_t position_of(const Call& call, int64_t b, int64_t t) const override {
    const int64_t last = call.q.shape[2] - 1, start = RopeQk::position_of(call, b, 0);
    return RopeQk::position_of(call, b, last) - start == last ? start + t : RopeQk::position_of(call, b, t);
  }
};

struct PositionsIn16Bits : RopeQk {
  int64_t position_of(const Call& call, int64_t b, int64_t t) const override {
    return static_cast<uint16_t>(RopeQk::position_of(call, b, t));
  }
};

struct PositionsAsInt32 : RopeQk {
  int64_t position_of(const Call& call, int64_t b, int64_t t) const override {
    return present(call.positions) ? integer_at(call.positions, b * call.q.shape[2] + t) : t;
  }
};

struct PositionsClamped : RopeQk {
  int64_t position_of(const Call& call, int64_t b, int64_t t) const override {
    return std::min<int64_t>(RopeQk::position_of(call, b, t), 8191);
  }
};

// Angles.

struct PositionNarrowed : RopeQk {
  float angle_of(const Call& call, int64_t position, float frequency) const override {
    return (call.q.dtype == ATTNCHECK_BF16 ? rounded(ATTNCHECK_BF16, static_cast<float>(position))
                                           : static_cast<float>(position)) *
           frequency;
  }
};

struct FrequencyNarrowed : RopeQk {
  float frequency_of(const Call& call, int64_t pair) const override {
    return rounded(call.q.dtype, RopeQk::frequency_of(call, pair));
  }
};

struct AngleInBf16 : RopeQk {
  float angle_of(const Call& call, int64_t position, float frequency) const override {
    return rounded(ATTNCHECK_BF16, RopeQk::angle_of(call, position, frequency));
  }
};

// The outer product of positions and frequencies is a matrix product.
struct AngleInTf32 : RopeQk {
  float angle_of(const Call& /*call*/, int64_t position, float frequency) const override {
    const auto truncated = [](float value) {
      return std::bit_cast<float>(std::bit_cast<uint32_t>(value) & ~0x1fffU);
    };
    return truncated(static_cast<float>(position)) * truncated(frequency);
  }
};

struct FrequenciesOverHeadDim : RopeQk {
  float frequency_of(const Call& call, int64_t pair) const override {
    Call whole = call;
    whole.rotary_dim = call.q.shape[3];
    return RopeQk::frequency_of(whole, pair);
  }
};

struct FrequencyOfChannel : RopeQk {
  float frequency_of(const Call& call, int64_t pair) const override {
    return RopeQk::frequency_of(call, channels_of(call, pair).first);
  }
};

struct FrequenciesCachedByDim : RopeQk {
  void rotate(const Call& call, float direction) const override {
    Call cached = call;
    if (call.theta != 0) {
      if (call.rotary_dim != rotary_dim) theta = call.theta;
      rotary_dim = call.rotary_dim;
      cached.theta = theta;
    }
    RopeQk::rotate(cached, direction);
  }

  mutable int64_t rotary_dim = 0;
  mutable double theta = 0;
};

// Tables.

struct SharedTablesWithBatchStride : RopeQk {
  int64_t table_offset(const Call& call, const attncheck_tensor& table, int64_t b, int64_t position,
                       int64_t pair) const override {
    const bool is_shared = !present(call.positions) && table.shape[0] == 1;
    return RopeQk::table_offset(call, table, b, position, pair) + (is_shared ? b * table.stride[0] : 0);
  }
};

struct TableOfFirstRow : RopeQk {
  int64_t table_offset(const Call& call, const attncheck_tensor& table, int64_t /*b*/, int64_t position,
                       int64_t pair) const override {
    return RopeQk::table_offset(call, table, 0, position, pair);
  }
};

struct TableColumnsWrapAt64 : RopeQk {
  int64_t table_offset(const Call& call, const attncheck_tensor& table, int64_t b, int64_t position,
                       int64_t pair) const override {
    return RopeQk::table_offset(call, table, b, position, pair % 64);
  }
};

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

// Q and K, and in place.

struct KWithStridesOfQ : RopeQk {
  void rotate(const Call& call, float direction) const override {
    Call shared = call;
    shared.k.stride[2] = call.q.stride[2];
    RopeQk::rotate(shared, direction);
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

template <class Fault>
void add_qk(Catalogue& catalogue, const char* name, const char* description) {
  catalogue.add(rope_qk_listing<Fault>(name, description));
}

}  // namespace

void add_rope_qk_faults(Catalogue& catalogue) {
  add_qk<PositionsIgnoredInPrefill>(catalogue, "qk-prefill-from-zero",
                                    "a prefill's tokens count from 0, whatever their positions");
  add_qk<PositionsOfFirstRow>(catalogue, "qk-positions-of-row-0",
                              "every batch row uses the first one's positions");
  add_qk<ConsecutiveIfEndsAre>(catalogue, "qk-consecutive-shortcut",
                               "positions are taken to be consecutive if the first and the last are");
  add_qk<PositionsIn16Bits>(catalogue, "qk-positions-16-bit", "positions are held in 16 bits");
  add_qk<PositionsAsInt32>(catalogue, "qk-positions-as-int32", "the int64 positions are read as int32");
  add_qk<PositionsClamped>(catalogue, "qk-positions-clamped", "positions are clamped to a context of 8,192");
  add_qk<PositionNarrowed>(catalogue, "qk-position-narrowed", "a BF16 kernel converts the position to BF16");
  add_qk<FrequencyNarrowed>(catalogue, "qk-frequency-narrowed", "the frequencies are kept in q's type");
  add_qk<AngleInBf16>(catalogue, "qk-angle-bf16", "the angle is rounded to BF16");
  add_qk<AngleInTf32>(catalogue, "qk-angle-tf32", "positions and frequencies are multiplied in TF32");
  add_qk<FrequenciesOverHeadDim>(catalogue, "qk-frequencies-over-head",
                                 "a partial rotation takes the whole head's frequencies");
  add_qk<FrequencyOfChannel>(catalogue, "qk-frequency-of-channel",
                             "an interleaved pair's frequency is taken from its channel");
  add_qk<FrequenciesCachedByDim>(catalogue, "qk-frequencies-cached",
                                 "the frequencies are cached by rotary_dim, so a new theta is missed");
  add_qk<SharedTablesWithBatchStride>(catalogue, "qk-shared-tables-strided",
                                      "tables that the batch shares are read with a batch stride");
  add_qk<TableOfFirstRow>(catalogue, "qk-tables-of-row-0", "every batch row uses the first one's tables");
  add_qk<TableColumnsWrapAt64>(catalogue, "qk-64-pairs",
                               "pairs from 64 on reuse the first 64 columns of the tables");
  add_qk<PartnerAtHalfTheHead>(catalogue, "qk-partner-at-half-head",
                               "a partial rotation finds a partner at D/2, and not at R/2");
  add_qk<TailNotCopied>(catalogue, "qk-tail-not-copied", "channels past rotary_dim are not written");
  add_qk<TailTurnedByZero>(catalogue, "qk-tail-turned-by-zero",
                           "channels past rotary_dim are turned by an angle of 0, which loses -0");
  add_qk<KWithStridesOfQ>(catalogue, "qk-k-with-q-stride", "K is read with Q's token stride");
  add_qk<KRotatedForEachQueryHead>(catalogue, "qk-k-for-each-head",
                                   "each query head rotates its K, which adds up in place");
  add_qk<AllHeadsOfQkvRotated>(catalogue, "qk-v-rotated", "a fast path for one QKV tensor rotates V too");
  add_qk<FirstChannelReadAgain>(catalogue, "qk-in-place-rereads",
                                "in place, the first channel is read again after it is written");
  add_qk<EagerFused>(catalogue, "qk-eager-fused", "it rounds once where it claims PyTorch's eager order");
  add_qk<GradientTurnsForward>(catalogue, "qk-gradient-turns-forward",
                               "the backward pass does not negate the sines");
  add_qk<GradientAlwaysSplit>(catalogue, "qk-gradient-always-split",
                              "the backward pass is not told of interleaved pairs");
  add_qk<GradientOfTailIsZero>(catalogue, "qk-gradient-tail-zero",
                               "channels past rotary_dim get no gradient");
}

}  // namespace attncheck::kernels
