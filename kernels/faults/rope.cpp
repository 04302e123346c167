// Faults of every kind in RoPE.
#include <algorithm>
#include <array>

#include "kernels/faults/faults.hpp"

namespace attncheck::kernels {
namespace {

struct TablesWrapAt16Heads : Rope {
  Turn load_turn(const attncheck_rope& call, int64_t b, int64_t h, int64_t t, int64_t pair) const override {
    return Rope::load_turn(call, b, h % 16, t, pair);
  }
};

struct TablesOfFirstBatch : Rope {
  Turn load_turn(const attncheck_rope& call, int64_t /*b*/, int64_t h, int64_t t,
                 int64_t pair) const override {
    return Rope::load_turn(call, 0, h, t, pair);
  }
};

struct PairByBitMask : Rope {
  Turn load_turn(const attncheck_rope& call, int64_t b, int64_t h, int64_t t, int64_t pair) const override {
    return Rope::load_turn(call, b, h, t, pair & (call.cos.shape[3] - 1));
  }
};

struct SinWithCosStrides : Rope {
  void apply(const attncheck_rope& call, attncheck_context& context) const override {
    attncheck_rope shared = call;
    std::ranges::copy(call.cos.stride, shared.sin.stride);
    Rope::apply(shared, context);
  }
};

struct TokenGridLimit : Rope {
  void rotate_row(const attncheck_rope& call, int64_t b, int64_t h, int64_t t) const override {
    if (b * call.x.shape[2] + t < 65535) Rope::rotate_row(call, b, h, t);
  }
};

struct InterleavedTurnsBack : Rope {
  Channels channels_of(const attncheck_rope& call, int64_t pair) const override {
    if (call.pairing == ATTNCHECK_PAIRING_INTERLEAVED) return {2 * pair + 1, 2 * pair};
    return Rope::channels_of(call, pair);
  }
};

struct TablesNarrowed : Rope {
  Turn load_turn(const attncheck_rope& call, int64_t b, int64_t h, int64_t t, int64_t pair) const override {
    const Turn turn = Rope::load_turn(call, b, h, t, pair);
    return {rounded(call.x.dtype, turn.cos), rounded(call.x.dtype, turn.sin)};
  }
};

struct SineProductRounded : Rope {
  float combine(const attncheck_rope& call, float own, float partner, Turn turn) const override {
    if (call.rounding != ATTNCHECK_ROUNDING_ORDERED) return Rope::combine(call, own, partner, turn);
    return rounded(call.x.dtype, own * turn.cos) + rounded(call.x.dtype, partner * turn.sin);
  }
};

struct TiesAwayFromZero : Rope {
  float combine(const attncheck_rope& call, float own, float partner, Turn turn) const override {
    const bool narrows = call.rounding == ATTNCHECK_ROUNDING_ORDERED && call.x.dtype == ATTNCHECK_BF16;
    if (!narrows) return Rope::combine(call, own, partner, turn);
    const uint32_t product = std::bit_cast<uint32_t>(own * turn.cos) + 0x8000;
    return std::fma(partner, turn.sin, from_bf16(static_cast<uint16_t>(product >> 16)));
  }
};

struct SubnormalsFlushed : Rope {
  float combine(const attncheck_rope& call, float own, float partner, Turn turn) const override {
    const float sum = Rope::combine(call, own, partner, turn);
    return std::fpclassify(sum) == FP_SUBNORMAL ? std::copysign(0.0F, sum) : sum;
  }
};

struct IdentityWhenCosIsOne : Rope {
  float combine(const attncheck_rope& call, float own, float partner, Turn turn) const override {
    return turn.cos == 1 ? own : Rope::combine(call, own, partner, turn);
  }
};

struct TablesCachedByShape : Rope {
  void apply(const attncheck_rope& call, attncheck_context& context) const override {
    if (!std::ranges::equal(call.cos.shape, shape)) turns.clear();
    std::ranges::copy(call.cos.shape, shape.begin());
    next = 0;
    Rope::apply(call, context);
  }
  Turn load_turn(const attncheck_rope& call, int64_t b, int64_t h, int64_t t, int64_t pair) const override {
    if (next == turns.size()) turns.push_back(Rope::load_turn(call, b, h, t, pair));
    return turns[next++];
  }

  mutable std::array<int64_t, 4> shape{};
  mutable std::vector<Turn> turns;  // in the order of their use
  mutable size_t next = 0;
};

// That is right for interleaved pairs, whose two channels are adjacent.
struct AngleSharedByTwoPairs : Rope {
  Turn load_turn(const attncheck_rope& call, int64_t b, int64_t h, int64_t t, int64_t pair) const override {
    return Rope::load_turn(call, b, h, t,
                           call.pairing == ATTNCHECK_PAIRING_INTERLEAVED ? pair : pair - pair % 2);
  }
};

}  // namespace

void add_rope_faults(Catalogue& catalogue) {
  catalogue.add(
      cpu_listing<TablesWrapAt16Heads>("rope-16-heads", "heads from 16 on reuse the tables of the first 16"));
  catalogue.add(cpu_listing<TablesOfFirstBatch>("rope-tables-of-batch-0",
                                                "every batch row uses the first one's tables"));
  catalogue.add(cpu_listing<PairByBitMask>(
      "rope-power-of-two",
      "the table column is found with a bit mask, which is wrong unless D/2 is a power of two"));
  catalogue.add(
      cpu_listing<SinWithCosStrides>("rope-sin-with-cos-strides", "sin is read with cos's strides"));
  catalogue.add(cpu_listing<TokenGridLimit>("rope-grid-limit",
                                            "batch times tokens is one grid axis, cut off at 65,535"));
  catalogue.add(cpu_listing<InterleavedTurnsBack>(
      "rope-interleaved-turns-back", "interleaved pairs are swapped, so they turn the other way"));
  catalogue.add(cpu_listing<TablesNarrowed>("rope-tables-narrowed", "the tables are converted to x's type"));
  catalogue.add(
      cpu_listing<SineProductRounded>("rope-sine-rounded", "the sine product is rounded to x's type too"));
  catalogue.add(cpu_listing<TiesAwayFromZero>(
      "rope-ties-away", "the cosine product's rounding to BF16 breaks ties away from zero"));
  catalogue.add(
      cpu_listing<SubnormalsFlushed>("rope-subnormals-flushed", "subnormal results are flushed to zero"));
  catalogue.add(cpu_listing<IdentityWhenCosIsOne>(
      "rope-identity-shortcut",
      "a pair is copied when its cosine has rounded to 1, though its sine is not 0"));
  catalogue.add(cpu_listing<TablesCachedByShape>(
      "rope-tables-cached", "the tables are cached by shape, so a second call's new tables are missed"));
  catalogue.add(cpu_listing<AngleSharedByTwoPairs>(
      "rope-angle-shared-by-two-pairs",
      "with split pairs, two adjacent channels are turned as one vector by a single cos and sin, so each odd "
      "pair gets the angle of the pair before"));
}

}  // namespace attncheck::kernels
