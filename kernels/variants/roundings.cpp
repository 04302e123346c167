// Roundings that ordinary flash kernels make, and that must pass without any declaration.
#include <algorithm>

#include "kernels/variants/narrowing.hpp"
#include "kernels/variants/row_by_row.hpp"
#include "kernels/variants/variants.hpp"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace attncheck::kernels {
namespace {

struct SumOfRoundedP : Flash {
  void accumulate(const Query& query, const KvHead& head, KeyTile tile, std::span<const float> scores,
                  Running& running) const override {
    for (int64_t n = tile.first; n < tile.end; ++n) {
      if (scores[n - tile.first] == kMinusInfinity) continue;
      const float weight = as_operand(query.call, exponential(scores[n - tile.first] - running.max));
      running.sum += weight;
      add_scaled(running.out, weight, head.v[n]);
    }
  }
};

// Two passes: the first finds the maximum and the sum.
struct NormalisedP : RowByRow {
  Running attend_row(const Query& query, const KvHead& head) const override {
    const int64_t keys = query.call.k.shape[2];
    Running totals = attend_keys(query, head, {0, keys});
    if (totals.sum == 0) return totals;
    Running row{log_sum_exp(totals), 1, std::vector<float>(totals.out.size())};
    for (int64_t n = 0; n < keys; ++n) {
      if (!sees(query, n)) continue;
      const float p = exponential(score(query, n, dot(query.q, head.k[n])) - totals.max) / totals.sum;
      add_scaled(row.out, as_operand(query.call, p), head.v[n]);
    }
    return row;
  }
};

struct DsFromRoundedP : Flash {
  float probability(const Query& query, const QueryGradient& gradient, int64_t n, float dot) const override {
    return as_operand(query.call, Flash::probability(query, gradient, n, dot));
  }
};

struct DsBeforeScale : Flash {
  float score_gradient(const Query& query, const QueryGradient& gradient, const Pair& pair) const override {
    const Call& call = query.call;
    const float capped = call.softcap > 0 ? std::tanh(call.scale * pair.dot / call.softcap) : 0;
    return call.scale * as_operand(call, pair.p * (pair.dp - gradient.delta) * (1 - capped * capped));
  }
};

struct DeltaFromP : Flash {
  void backward_queries(const Call& call, int64_t b, int64_t h, int64_t first, int64_t end,
                        const KvHead& head, KvHead& sums) const override {
    const int64_t keys = call.k.shape[2];
    for (int64_t i = first; i < end; ++i) {
      const Query query = load_query(call, b, h, i);
      QueryGradient gradient = start_gradient(query);
      gradient.delta = -lse_gradient(query);
      for (int64_t n = 0; n < keys; ++n) {
        if (!sees(query, n)) continue;
        const float p = probability(query, gradient, n, dot(query.q, head.k[n]));
        gradient.delta += p * dot(gradient.d_out, head.v[n]);
      }
      differentiate_tile(query, head, {0, keys}, gradient, sums);
      store_row(call.dq, b, h, i, gradient.dq);
    }
  }
};

struct GqaRoundedByHead : Flash {
  void backward_head(const Call& call, int64_t b, int64_t h, const KvHead& head,
                     KvHead& sums) const override {
    const int64_t keys = call.k.shape[2];
    KvHead own{Rows(keys, call.k.shape[3]), Rows(keys, call.v.shape[3])};
    Flash::backward_head(call, b, h, head, own);
    for (int64_t n = 0; n < keys; ++n) {
      round_each(call.q.dtype, own.k[n]);
      round_each(call.q.dtype, own.v[n]);
      add_scaled(sums.k[n], 1, own.k[n]);
      add_scaled(sums.v[n], 1, own.v[n]);
    }
  }
};

// Keeping 11 significant bits makes a relative error of up to 2^-11, as a GPU's tanh instruction does.
struct ApproximateTanh : Flash {
  static float capped(const Call& call, float dot) {
    return rounded_to_tf32(std::tanh(call.scale * dot / call.softcap));
  }
  float score(const Query& query, int64_t n, float dot) const override {
    const Call& call = query.call;
    if (call.softcap == 0) return Flash::score(query, n, dot);
    float value = call.softcap * capped(call, dot);
    if (present(call.bias)) value += bias(query, n);
    if (present(call.alibi_slopes)) value -= alibi(query, n);
    return value;
  }
  float score_slope(const Query& query, float dot) const override {
    const float tanh = query.call.softcap == 0 ? 0 : capped(query.call, dot);
    return query.call.scale * (1 - tanh * tanh);
  }
};

// While one lives, the processor reads and writes subnormal floats as zero.
class FlushingMode {
 public:
  FlushingMode() { write(saved_ | kFlushBits); }
  ~FlushingMode() { write(saved_); }
  FlushingMode(const FlushingMode&) = delete;
  FlushingMode& operator=(const FlushingMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlushBits = 0x8040;  // FTZ and DAZ
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#else
  static constexpr uint64_t kFlushBits = 1 << 24;  // AArch64's FZ
  static uint64_t read() {
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif
  uint64_t saved_ = read();
};

struct FlushToZero : Flash {
  void forward(const Call& call, attncheck_context& context) const override {
    const FlushingMode mode;
    Flash::forward(call, context);
  }
  void backward(const Call& call, attncheck_context& context) const override {
    const FlushingMode mode;
    Flash::backward(call, context);
  }
};

struct UnfusedRope : Rope {
  float combine(const attncheck_rope& call, float own, float partner, Turn turn) const override {
    const float product = own * turn.cos;
    return (call.rounding == ATTNCHECK_ROUNDING_ORDERED ? rounded(call.x.dtype, product) : product) +
           partner * turn.sin;
  }
};

}  // namespace

void add_rounding_variants(Catalogue& catalogue) {
  catalogue.add(
      attention_variant<SumOfRoundedP>("sum-of-rounded-p", "the row sum is taken from the rounded P"));
  catalogue.add(attention_variant<NormalisedP>("normalised-p", "P is normalised before it is rounded"));
  catalogue.add(attention_variant<DsFromRoundedP>("ds-from-rounded-p", "dS is built from the rounded P"));
  catalogue.add(
      attention_variant<DsBeforeScale>("ds-before-scale", "dS is rounded before the scale is applied"));
  catalogue.add(without_ring(
      attention_variant<DeltaFromP>("delta-from-p", "Delta is rowsum(P * dP), not rowsum(dO * O)")));
  catalogue.add(attention_variant<GqaRoundedByHead>(
      "gqa-rounded-by-head", "dK and dV are rounded for each query head, then summed"));
  catalogue.add(only_for_types(ATTNCHECK_BF16 | ATTNCHECK_FP16,
                               attention_variant<ApproximateTanh>(
                                   "approximate-tanh", "the softcap's tanh has a relative error of 2^-11")));
  catalogue.add(
      attention_variant<FlushToZero>("flush-to-zero", "subnormal floats are read and written as zero"));
  Listing rope = cpu_listing<UnfusedRope>("rope-unfused", "RoPE without FMA contraction");
  rope.attention = nullptr;
  catalogue.add(rope);
}

}  // namespace attncheck::kernels
