// Wrong terms and factors in dQ, dK and dV.
#include <algorithm>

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
}

}  // namespace attncheck::kernels
