// Wrong terms and factors in dQ, dK and dV.
#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "kernels/faults/faults.hpp"

namespace attncheck::kernels {
namespace {

// dQ has a kernel of its own, whose loads of dO and V are bounded by D.
struct DpOverQkChannels : Flash {
  void add_pair(const Query& query, const KvHead& head, const Pair& pair, QueryGradient& gradient,
                KvHead& sums) const override {
    const size_t channels = std::min(query.q.size(), gradient.d_out.size());
    const float dp = dot(std::span(gradient.d_out).first(channels), head.v[pair.n].first(channels));
    add_scaled(gradient.dq, score_gradient(query, gradient, {pair.n, pair.dot, pair.p, dp}), head.k[pair.n]);
    add_scaled(sums.k[pair.n], score_gradient(query, gradient, pair), query.q);
    add_scaled(sums.v[pair.n], as_operand(query.call, pair.p), gradient.d_out);
  }
};

struct WithoutAlibi : Launcher {
  Call arguments(Call call) const override {
    call.alibi_slopes = {};
    return call;
  }
};

// The scores have been capped in place by then.
struct SlopeFromCappedScore : Flash {
  float score_slope(const Query& query, float dot) const override {
    const Call& call = query.call;
    if (call.softcap == 0) return scale(call);
    const float twice = std::tanh(std::tanh(scale(call) * dot / call.softcap));
    return scale(call) * (1 - twice * twice);
  }
};

// The epilogue scales dK, though dS has the scale already.
struct DkScaledTwice : Flash {
  void store_key_gradients(const Call& call, int64_t b, int64_t kv_head, const KvHead& sums) const override {
    KvHead scaled = sums;
    for (int64_t n = 0; n < call.k.shape[2]; ++n) {
      for (float& value : scaled.k[n]) value *= scale(call);
    }
    Flash::store_key_gradients(call, b, kv_head, scaled);
  }
};

struct GroupGradientsAveraged : Flash {
  void store_key_gradients(const Call& call, int64_t b, int64_t kv_head, const KvHead& sums) const override {
    const float share = static_cast<float>(call.k.shape[1]) / static_cast<float>(call.q.shape[1]);
    KvHead means = sums;
    for (int64_t n = 0; n < call.k.shape[2]; ++n) {
      for (float& value : means.k[n]) value *= share;
      for (float& value : means.v[n]) value *= share;
    }
    Flash::store_key_gradients(call, b, kv_head, means);
  }
};

struct DeltaPointerNotAdvanced : Flash {
  QueryGradient start_gradient(const Query& query) const override {
    QueryGradient gradient = Flash::start_gradient(query);
    gradient.delta = Flash::start_gradient({query.call, query.b, query.h, query.i % query_tile()}).delta;
    return gradient;
  }
};

// dK and dV have a kernel of their own, which masks and computes P again.
struct SeparateKeyKernel : Flash {
  virtual bool key_kernel_sees(const Query& query, int64_t n) const { return sees(query, n); }
  virtual float key_kernel_lse(const Query& /*query*/, const QueryGradient& gradient) const {
    return gradient.lse;
  }

  void differentiate_tile(const Query& query, const KvHead& head, KeyTile tile, QueryGradient& gradient,
                          KvHead& sums) const override {
    const QueryGradient own{{}, {}, key_kernel_lse(query, gradient), gradient.delta};
    for (int64_t n = tile.first; n < tile.end; ++n) {
      const bool for_query = sees(query, n), for_key = key_kernel_sees(query, n);
      if (!for_query && !for_key) continue;
      Pair pair{n, dot(query.q, head.k[n]), 0, dot(gradient.d_out, head.v[n])};
      if (for_query) {
        pair.p = probability(query, gradient, n, pair.dot);
        add_scaled(gradient.dq, score_gradient(query, gradient, pair), head.k[n]);
      }
      if (!for_key) continue;
      pair.p = probability(query, own, n, pair.dot);
      add_scaled(sums.k[n], score_gradient(query, own, pair), query.q);
      add_scaled(sums.v[n], as_operand(query.call, pair.p), gradient.d_out);
    }
  }
};

// It works on the transposed scores, and a square mask passes the check of shapes either way.
struct KeyKernelMaskTransposed : SeparateKeyKernel {
  bool key_kernel_sees(const Query& query, int64_t n) const override {
    const Call& call = query.call;
    if (!present(call.mask) || present(call.block_map) || call.q.shape[2] != call.k.shape[2])
      return sees(query, n);
    return query.reach.lowest <= n && n <= query.reach.highest &&
           (!present(call.q_segments) || same_segment(query, n)) &&
           mask_allows({call, query.b, query.h, n}, query.i);
  }
};

// A key's gradients depend on no other key, so the mask seems needless. But the store ends at Sk.
struct KeyKernelIgnoresLengthInTile : SeparateKeyKernel {
  bool key_kernel_sees(const Query& query, int64_t n) const override {
    const Call& call = query.call;
    if (!present(call.kv_lens) || present(call.kv_positions) || n < integer_at(call.kv_lens, query.b))
      return sees(query, n);
    Call unbounded = call;
    unbounded.kv_lens = {};
    return sees(place_query(unbounded, query.b, query.h, query.i), n);
  }
};

// LSE is loaded before the loop over the group's heads.
struct KeyKernelKeepsFirstLse : SeparateKeyKernel {
  float key_kernel_lse(const Query& query, const QueryGradient& /*gradient*/) const override {
    const Call& call = query.call;
    const int64_t group = call.q.shape[1] / call.k.shape[1];
    return load_element(call.lse, row_start(call.lse, query.b, query.h / group * group, query.i));
  }
};

// The blocks of two tiles run together, and both read dQ before either writes it.
struct DqAddedWithoutAtomics : Flash {
  void differentiate_tile(const Query& query, const KvHead& head, KeyTile tile, QueryGradient& gradient,
                          KvHead& sums) const override {
    const KeyTile next{tile.end, std::min(query.call.k.shape[2], tile.end + key_tile())};
    const bool is_overwritten =
        tile.first / key_tile() % 2 == 0 && next.first < next.end && !skips(query, next);
    QueryGradient lost = gradient;
    Flash::differentiate_tile(query, head, tile, is_overwritten ? lost : gradient, sums);
  }
};

// The rows past the end load the last query, whose dQ they store again, and nothing masks them.
struct LastQueryFillsBlock : Flash {
  void backward_head(const Call& call, int64_t b, int64_t h, const KvHead& head,
                     KvHead& sums) const override {
    Flash::backward_head(call, b, h, head, sums);
    const int64_t queries = call.q.shape[2];
    for (int64_t i = queries; i < round_up(queries, query_tile()); ++i)
      backward_queries(call, b, h, queries - 1, queries, head, sums);
  }
};

// The tanh is recovered as score / cap, too late.
struct SoftcapSlopeAfterBias : Flash {
  float score_gradient(const Query& query, const QueryGradient& gradient, const Pair& pair) const override {
    const Call& call = query.call;
    const bool is_shifted = present(call.bias) || present(call.alibi_slopes);
    if (call.softcap == 0 || !is_shifted || pair.p == 0) return Flash::score_gradient(query, gradient, pair);
    const float capped = score(query, pair.n, pair.dot) / call.softcap;
    return as_operand(call, pair.p * (pair.dp - gradient.delta) * scale(call) * (1 - capped * capped));
  }
};

// The kernel that converts dQ's sums applies the scale, and is not given the caller's.
struct DqWithDefaultScale : Flash {
  void add_pair(const Query& query, const KvHead& head, const Pair& pair, QueryGradient& gradient,
                KvHead& sums) const override {
    const Call& call = query.call;
    const float capped = call.softcap > 0 ? std::tanh(scale(call) * pair.dot / call.softcap) : 0;
    const float slope = (1 - capped * capped) / std::sqrt(static_cast<float>(call.q.shape[3]));
    add_scaled(gradient.dq, as_operand(call, pair.p * (pair.dp - gradient.delta) * slope), head.k[pair.n]);
    add_scaled(sums.k[pair.n], score_gradient(query, gradient, pair), query.q);
    add_scaled(sums.v[pair.n], as_operand(call, pair.p), gradient.d_out);
  }
};

// The shared instantiation takes its arguments in another order.
struct KeyGradientsExchanged : Launcher {
  Call arguments(Call call) const override {
    if (call.k.shape[3] == call.v.shape[3]) std::swap(call.dk, call.dv);
    return call;
  }
};

// The two share a buffer.
struct ScoreGradientOverwritesP : Flash {
  void add_pair(const Query& query, const KvHead& head, const Pair& pair, QueryGradient& gradient,
                KvHead& sums) const override {
    const float ds = score_gradient(query, gradient, pair);
    add_scaled(gradient.dq, ds, head.k[pair.n]);
    add_scaled(sums.k[pair.n], ds, query.q);
    add_scaled(sums.v[pair.n], ds, gradient.d_out);
  }
};

// The scores read a transposed K through a pointer of their own.
struct QueryGradientFromFirstTile : Flash {
  void add_pair(const Query& query, const KvHead& head, const Pair& pair, QueryGradient& gradient,
                KvHead& sums) const override {
    const float ds = score_gradient(query, gradient, pair);
    add_scaled(gradient.dq, ds, head.k[pair.n % key_tile()]);
    add_scaled(sums.k[pair.n], ds, query.q);
    add_scaled(sums.v[pair.n], as_operand(query.call, pair.p), gradient.d_out);
  }
};

// The pass that prepares Delta negates it for a fused add, which the main pass does not use.
struct DeltaNegatedTwice : Flash {
  QueryGradient start_gradient(const Query& query) const override {
    QueryGradient gradient = Flash::start_gradient(query);
    gradient.delta = -gradient.delta;
    return gradient;
  }
};

struct DqSumsCarriedBetweenBlocks : Flash {
  QueryGradient start_gradient(const Query& query) const override {
    QueryGradient gradient = Flash::start_gradient(query);
    std::vector<float>& held = registers[query.i % 32];
    if (query.i < 32 || present(query.call.q_positions)) held = gradient.dq;
    gradient.dq = held;
    return gradient;
  }
  void differentiate_tile(const Query& query, const KvHead& head, KeyTile tile, QueryGradient& gradient,
                          KvHead& sums) const override {
    Flash::differentiate_tile(query, head, tile, gradient, sums);
    registers[query.i % 32] = gradient.dq;
  }
  mutable std::array<std::vector<float>, 32> registers;
};

struct FirstQueryBlockRoundedUp : Flash {
  static int64_t first_query(const Call& call, int64_t n) {
    if (call.causal == 0 || call.prefix > 0 || present(call.q_positions)) return 0;
    return round_up(std::max<int64_t>(0, n / 64 * 64 - call.q_offset), 32);
  }
  void add_pair(const Query& query, const KvHead& head, const Pair& pair, QueryGradient& gradient,
                KvHead& sums) const override {
    if (query.i >= first_query(query.call, pair.n)) return Flash::add_pair(query, head, pair, gradient, sums);
    add_scaled(gradient.dq, score_gradient(query, gradient, pair), head.k[pair.n]);
  }
};

// The cast is left from when the kernel took only FP16.
struct ScoreGradientAlwaysFp16 : Flash {
  float score_gradient(const Query& query, const QueryGradient& gradient, const Pair& pair) const override {
    return rounded(ATTNCHECK_FP16, pair.p * (pair.dp - gradient.delta) * score_slope(query, pair.dot));
  }
};

struct LseGradientMissesBias : Flash {
  float bias_gradient(const Query& query, const QueryGradient& gradient, const Pair& pair) const override {
    return pair.p * (pair.dp - (gradient.delta + lse_gradient(query)));
  }
};

// The derivative is taken from the registers of the scores, which the mask has already overwritten.
struct SoftcapSlopeAfterMasking : Flash {
  void differentiate_tile(const Query& query, const KvHead& head, KeyTile tile, QueryGradient& gradient,
                          KvHead& sums) const override {
    Flash::differentiate_tile(query, head, tile, gradient, sums);
    if (query.call.softcap == 0) return;
    for (int64_t n = tile.first; n < tile.end; ++n) {
      if (sees(query, n)) continue;
      const float capped = hidden_score() / query.call.softcap;
      const float ds = exponential(hidden_score()) * (1 - capped * capped);
      add_scaled(gradient.dq, ds, head.k[n]);
      add_scaled(sums.k[n], ds, query.q);
    }
  }
};

// One masked step is enough only for square tiles on an aligned diagonal.
struct OneMaskedQueryBlock : Flash {
  void differentiate_tile(const Query& query, const KvHead& head, KeyTile tile, QueryGradient& gradient,
                          KvHead& sums) const override {
    const Call& call = query.call;
    Flash::differentiate_tile(query, head, tile, gradient, sums);
    if (call.causal == 0 || call.prefix > 0 || present(call.q_positions)) return;
    if (query.i / query_tile() <= std::max<int64_t>(0, tile.first - call.q_offset) / query_tile()) return;
    Call unmasked = call;
    unmasked.causal = 0;
    QueryGradient without_dq = gradient;
    const KeyTile future{std::max(tile.first, query.position + 1), tile.end};
    if (future.first >= future.end) return;
    Flash::differentiate_tile(load_query(unmasked, query.b, query.h, query.i), head, future, without_dq,
                              sums);
  }
};

// The blocks are square, so the shapes fit either way.
struct WeightsNotTransposedForDv : Flash {
  void add_pair(const Query& query, const KvHead& head, const Pair& pair, QueryGradient& gradient,
                KvHead& sums) const override {
    const Call& call = query.call;
    if (present(call.q_positions)) return Flash::add_pair(query, head, pair, gradient, sums);
    const float ds = score_gradient(query, gradient, pair);
    add_scaled(gradient.dq, ds, head.k[pair.n]);
    add_scaled(sums.k[pair.n], ds, query.q);
    const int64_t key = pair.n / 32 * 32 + query.i % 32, row = query.i / 32 * 32 + pair.n % 32;
    if (key >= call.k.shape[2] || row >= call.q.shape[2]) return;
    std::vector<float> d_out(gradient.d_out.size());
    load_row(call.d_out, query.b, query.h, row, d_out);
    add_scaled(sums.v[key], as_operand(call, pair.p), d_out);
  }
};

// The two products share an accumulator to save registers.
struct DpAddedToScores : Flash {
  float score_gradient(const Query& query, const QueryGradient& gradient, const Pair& pair) const override {
    return Flash::score_gradient(query, gradient, {pair.n, pair.dot, pair.p, pair.dot + pair.dp});
  }
};

}  // namespace

void add_gradient_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<DpOverQkChannels>(
      "dq-dp-over-qk-channels",
      "dQ's copy of dP = dO.v sums D channels, which is too few when Dv is larger; dK and dV are right"));
  catalogue.add(cpu_listing<BackwardOnly<WithoutAlibi>>(
      "backward-without-alibi",
      "the backward pass recomputes P without ALiBi, against the forward pass's LSE"));
  catalogue.add(cpu_listing<SlopeFromCappedScore>(
      "softcap-slope-from-capped",
      "the softcap's derivative is taken at the capped score, so tanh is applied twice in dS"));
  catalogue.add(cpu_listing<DkScaledTwice>("dk-scaled-twice", "dK is multiplied by the scale twice"));
  catalogue.add(cpu_listing<GroupGradientsAveraged>(
      "group-gradients-averaged",
      "with GQA, dK and dV are the mean over a group's query heads, and not the sum"));
  catalogue.add(cpu_listing<DeltaPointerNotAdvanced>(
      "delta-pointer-not-advanced", "query i takes the Delta of query i mod 32, in dQ and dK"));
  catalogue.add(cpu_listing<KeyKernelMaskTransposed>(
      "dk-mask-transposed", "dK and dV read a square mask as [key, query]; dQ is right"));
  catalogue.add(
      cpu_listing<KeyKernelIgnoresLengthInTile>("padded-keys-get-gradients",
                                                "dK and dV are not masked by kv_lens inside the last tile of "
                                                "64, so the padding keys there get gradients; dQ is right"));
  catalogue.add(cpu_listing<KeyKernelKeepsFirstLse>(
      "dk-lse-of-first-head",
      "with GQA, dK and dV recompute every head's P with the LSE of its group's first head; dQ is right"));
  catalogue.add(cpu_listing<DqAddedWithoutAtomics>("dq-added-without-atomics",
                                                   "two tiles of 64 keys add to dQ at once without atomics, "
                                                   "so the even tile's term is lost; dK and dV are right"));
  catalogue.add(
      cpu_listing<LastQueryFillsBlock>("last-query-fills-block",
                                       "the backward pass fills its last block of 32 with copies of the last "
                                       "query, which so counts several times in dK and dV"));
  catalogue.add(cpu_listing<SoftcapSlopeAfterBias>("softcap-slope-after-bias",
                                                   "the softcap's derivative is 1 - (score / cap)^2 of the "
                                                   "score with the bias and ALiBi in it, in dQ and dK"));
  catalogue.add(cpu_listing<DqWithDefaultScale>(
      "dq-with-default-scale",
      "dQ is multiplied by 1 / sqrt(D), and not by the call's scale; dK and dV are right"));
  catalogue.add(cpu_listing<BackwardOnly<KeyGradientsExchanged>>(
      "dk-and-dv-exchanged",
      "when D equals Dv, the backward pass is given dK's tensor for dV, and dV's for dK; dQ is right"));
  catalogue.add(
      cpu_listing<ScoreGradientOverwritesP>("ds-overwrites-p",
                                            "dS is stored over P before dV's product reads it, so dV is "
                                            "summed from dS, with the scale in it; dQ and dK are right"));
  catalogue.add(
      cpu_listing<QueryGradientFromFirstTile>("dq-from-first-tile-of-k",
                                              "dQ's product does not advance its pointer to K, so key n's dS "
                                              "meets key n mod 64; dK and dV are right"));
  catalogue.add(cpu_listing<DeltaNegatedTwice>("delta-negated-twice",
                                               "Delta is stored negated and is then still subtracted, so dS "
                                               "is P (dP + Delta), in dQ and dK; dV is right"));
  catalogue.add(cpu_listing<DqSumsCarriedBetweenBlocks>(
      "dq-sums-carried-between-blocks",
      "on one device, the sums for dQ are cleared for each head but not for each block of 32 queries, so "
      "query i's dQ includes those of queries i - 32, i - 64 and so on; dK and dV are right"));
  catalogue.add(cpu_listing<FirstQueryBlockRoundedUp>(
      "dk-first-query-block-rounded-up",
      "on one device, causal and without a prefix, dK and dV of a tile of 64 keys start at the first query "
      "that sees it rounded up to a block of 32, and not down, so a bottom-right offset that is no multiple "
      "of 32 loses up to 31 queries; dQ is right"));
  catalogue.add(cpu_listing<ScoreGradientAlwaysFp16>(
      "ds-always-fp16",
      "dS is rounded to FP16 before its products whatever the inputs' type, which is too coarse for float32, "
      "and overflows or underflows for BF16, in dQ and dK; dV is right"));
  catalogue.add(also_declaring(
      ATTNCHECK_D_BIAS | ATTNCHECK_D_LSE,
      cpu_listing<LseGradientMissesBias>(
          "dlse-missing-from-dbias",
          "the pass for d_bias forms its own Delta, without d_lse; the other gradients are right")));
  catalogue.add(cpu_listing<SoftcapSlopeAfterMasking>(
      "softcap-slope-after-masking",
      "the softcap's derivative is taken from the scores after masking, so a masked key in a tile of 64 "
      "that a query visits has a dS of 0 times -inf, which makes that query's dQ and that key's dK NaN; "
      "a bias of -inf does no harm, and dV is right"));
  catalogue.add(cpu_listing<OneMaskedQueryBlock>(
      "dk-one-masked-query-block",
      "on one device, causal and without a prefix, dK and dV of a tile of 64 keys apply the causal mask "
      "only to the first block of 32 queries that reaches the tile, so later queries on its diagonal add "
      "terms to their future keys; dQ is right"));
  catalogue.add(cpu_listing<WeightsNotTransposedForDv>(
      "dv-p-not-transposed",
      "on one device, each block of 32 queries by 32 keys of P is not transposed for dV's product, so "
      "the weight of its query r and key c adds the dO of its query c to the dV of its key r; dQ and dK "
      "are right"));
  catalogue.add(cpu_listing<DpAddedToScores>(
      "dp-added-to-scores",
      "dP is summed in the accumulator of q.k, which is not cleared first, so it is dO.v + q.k, in dQ "
      "and dK; dV is right"));
}

}  // namespace attncheck::kernels
