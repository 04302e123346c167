// Wrong positions, frequencies and table entries in RoPE on Q and K.
#include <algorithm>

#include "kernels/common/elementwise_listings.hpp"
#include "kernels/common/views.hpp"
#include "kernels/cpu/rope_qk.hpp"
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

struct PositionsTokenMajor : RopeQk {
  int64_t position_of(const Call& call, int64_t b, int64_t t) const override {
    return present(call.positions) ? RopeQk::position_of(call, 0, t * call.q.shape[0] + b) : t;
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

// The exponents are linspace(0, 1, R / 2), with its end point.
struct ExponentsReachOne : RopeQk {
  float frequency_of(const Call& call, int64_t pair) const override {
    Call shorter = call;
    if (call.rotary_dim > 2) shorter.rotary_dim -= 2;
    return RopeQk::frequency_of(shorter, pair);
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

struct FrequenciesNotInverted : RopeQk {
  float frequency_of(const Call& call, int64_t pair) const override {
    return std::pow(static_cast<float>(call.theta),
                    static_cast<float>(2 * pair) / static_cast<float>(call.rotary_dim));
  }
};

}  // namespace

void add_rope_angle_faults(Catalogue& catalogue) {
  catalogue.add(rope_qk_listing<PositionsIgnoredInPrefill>(
      "qk-prefill-from-zero", "a prefill's tokens count from 0, whatever their positions"));
  catalogue.add(rope_qk_listing<PositionsOfFirstRow>("qk-positions-of-row-0",
                                                     "every batch row uses the first one's positions"));
  catalogue.add(rope_qk_listing<ConsecutiveIfEndsAre>(
      "qk-consecutive-shortcut", "positions are taken to be consecutive if the first and the last are"));
  catalogue.add(rope_qk_listing<PositionsIn16Bits>("qk-positions-16-bit", "positions are held in 16 bits"));
  catalogue.add(
      rope_qk_listing<PositionsAsInt32>("qk-positions-as-int32", "the int64 positions are read as int32"));
  catalogue.add(rope_qk_listing<PositionsClamped>("qk-positions-clamped",
                                                  "positions are clamped to a context of 8,192"));
  catalogue.add(rope_qk_listing<PositionsTokenMajor>("qk-positions-token-major",
                                                     "positions of [B, T] are read as [T, B]"));
  catalogue.add(rope_qk_listing<PositionNarrowed>("qk-position-narrowed",
                                                  "a BF16 kernel converts the position to BF16"));
  catalogue.add(
      rope_qk_listing<FrequencyNarrowed>("qk-frequency-narrowed", "the frequencies are kept in q's type"));
  catalogue.add(rope_qk_listing<AngleInBf16>("qk-angle-bf16", "the angle is rounded to BF16"));
  catalogue.add(
      rope_qk_listing<AngleInTf32>("qk-angle-tf32", "positions and frequencies are multiplied in TF32"));
  catalogue.add(rope_qk_listing<FrequenciesOverHeadDim>(
      "qk-frequencies-over-head", "a partial rotation takes the whole head's frequencies"));
  catalogue.add(rope_qk_listing<FrequencyOfChannel>(
      "qk-frequency-of-channel", "an interleaved pair's frequency is taken from its channel"));
  catalogue.add(rope_qk_listing<ExponentsReachOne>(
      "qk-exponents-reach-one", "pair c's frequency is theta^(-2c/(R - 2)), and not theta^(-2c/R)"));
  catalogue.add(rope_qk_listing<FrequenciesCachedByDim>(
      "qk-frequencies-cached", "the frequencies are cached by rotary_dim, so a new theta is missed"));
  catalogue.add(rope_qk_listing<SharedTablesWithBatchStride>(
      "qk-shared-tables-strided", "tables that the batch shares are read with a batch stride"));
  catalogue.add(
      rope_qk_listing<TableOfFirstRow>("qk-tables-of-row-0", "every batch row uses the first one's tables"));
  catalogue.add(rope_qk_listing<TableColumnsWrapAt64>(
      "qk-64-pairs", "pairs from 64 on reuse the first 64 columns of the tables"));
  catalogue.add(rope_qk_listing<AngleReducedByShortPi>(
      "qk-angle-reduced-by-short-pi",
      "the angle is reduced modulo 2 * 3.1416, so it falls behind by 1.5e-5 for each whole turn"));
  catalogue.add(rope_qk_listing<PositionsRunOnOverBatch>(
      "qk-positions-run-on",
      "with theta and without positions, token t of batch row b is turned as position b * T + t"));
  catalogue.add(
      rope_qk_listing<FrequenciesNotInverted>("qk-frequencies-not-inverted",
                                              "with theta, pair c's frequency is theta^(2c/R), without the "
                                              "reciprocal, so all but the first are too high"));
}

}  // namespace attncheck::kernels
