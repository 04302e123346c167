// Roundings beyond the flash model. Each kernel declares its own in `precision`.
#include "kernels/variants/narrowing.hpp"
#include "kernels/variants/row_by_row.hpp"
#include "kernels/variants/tf32.hpp"
#include "kernels/variants/variants.hpp"

namespace attncheck::kernels {
namespace {

// These kernels give up precision, not range: an overflow of FP16 would be a real fault.
float narrowed(const Call& call, float value) {
  const float result = rounded(call.q.dtype, value);
  return std::isinf(result) ? value : result;
}

// With the scale inside one operand, dS comes without it, and the other operand's gradient gets it last.
template <attncheck_tensor Call::*kGradient>
struct ScaledOperand : Flash {
  float scale(const Call& /*call*/) const override { return 1; }

  void add_pair(const Query& query, const KvHead& head, const Pair& pair, QueryGradient& gradient,
                KvHead& sums) const override {
    const Call& call = query.call;
    const float ds = score_gradient(query, gradient, pair);
    add_scaled(gradient.dq, kGradient == &Call::dq ? call.scale * ds : ds, head.k[pair.n]);
    add_scaled(sums.k[pair.n], kGradient == &Call::dk ? call.scale * ds : ds, query.q);
    add_scaled(sums.v[pair.n], as_operand(call, pair.p), gradient.d_out);
  }

  static void scale_each(const Call& call, std::span<float> row) {
    for (float& value : row) value = narrowed(call, call.scale * value);
  }
};

struct QScaled : ScaledOperand<&Call::dq> {
  Query load_query(const Call& call, int64_t b, int64_t h, int64_t i) const override {
    Query query = Flash::load_query(call, b, h, i);
    scale_each(call, query.q);
    return query;
  }
};

struct KScaled : ScaledOperand<&Call::dk> {
  KvHead load_kv_head(const Call& call, int64_t b, int64_t kv_head) const override {
    KvHead head = Flash::load_kv_head(call, b, kv_head);
    for (int64_t n = 0; n < call.k.shape[2]; ++n) scale_each(call, head.k[n]);
    return head;
  }
};

struct RoundedScores : Flash {
  float score(const Query& query, int64_t n, float dot) const override {
    return narrowed(query.call, Flash::score(query, n, narrowed(query.call, dot)));
  }
};

struct RoundedDp : Flash {
  float score_gradient(const Query& query, const QueryGradient& gradient, const Pair& pair) const override {
    return Flash::score_gradient(query, gradient, {pair.n, pair.dot, pair.p, narrowed(query.call, pair.dp)});
  }
};

// As from `(out * d_out).sum()` on tensors of the input type.
struct RoundedDelta : Flash {
  QueryGradient start_gradient(const Query& query) const override {
    QueryGradient gradient = Flash::start_gradient(query);
    std::vector<float> out(gradient.d_out.size());
    load_row(query.call.out, query.b, query.h, query.i, out);
    float sum = 0;
    for (size_t c = 0; c < out.size(); ++c) sum += narrowed(query.call, out[c] * gradient.d_out[c]);
    gradient.delta = narrowed(query.call, sum) - lse_gradient(query);
    return gradient;
  }
};

struct RoundedSplits : SplitKv {
  Partial attend_split(const Query& query, const KvHead& head, KeyTile split) const override {
    Partial partial = SplitKv::attend_split(query, head, split);
    round_each(query.call.q.dtype, partial.out);
    return partial;
  }
};

struct RoundedDvBlocks : Flash {
  void backward_queries(const Call& call, int64_t b, int64_t h, int64_t first, int64_t end,
                        const KvHead& head, KvHead& sums) const override {
    Flash::backward_queries(call, b, h, first, end, head, sums);
    for (int64_t n = 0; n < call.k.shape[2]; ++n) {
      for (float& value : sums.v[n]) value = narrowed(call, value);
    }
  }
};

// As in the first FlashAttention, which kept O and dQ in global memory between blocks of keys.
struct RoundedKeyBlocks : Flash {
  int64_t key_tile() const override { return 32; }

  void attend_tile(const Query& query, const KvHead& head, KeyTile tile, std::vector<float>& scores,
                   Running& running) const override {
    Flash::attend_tile(query, head, tile, scores, running);
    if (std::ranges::max(scores) == kMinusInfinity) return;
    for (float& value : running.out) value = narrowed(query.call, value / running.sum) * running.sum;
  }

  void differentiate_tile(const Query& query, const KvHead& head, KeyTile tile, QueryGradient& gradient,
                          KvHead& sums) const override {
    Flash::differentiate_tile(query, head, tile, gradient, sums);
    for (float& value : gradient.dq) value = narrowed(query.call, value);
  }
};

}  // namespace

void add_declared_variants(Catalogue& catalogue) {
  catalogue.add(
      attention_variant<QScaled>("q-scaled", "Q is scaled in its own type", ATTNCHECK_PRECISION_Q_SCALED));
  catalogue.add(
      attention_variant<KScaled>("k-scaled", "K is scaled in its own type", ATTNCHECK_PRECISION_K_SCALED));
  catalogue.add(attention_variant<RoundedScores>(
      "rounded-scores", "q.k and the score are each rounded to the input type", ATTNCHECK_PRECISION_SCORES));
  catalogue.add(
      attention_variant<RoundedDp>("rounded-dp", "dP is rounded to the input type", ATTNCHECK_PRECISION_DP));
  catalogue.add(attention_variant<RoundedSplits>(
      "rounded-splits", "split-KV with partial results in the input type", ATTNCHECK_PRECISION_OUT_PARTIALS));
  catalogue.add(attention_variant<RoundedDvBlocks>(
      "rounded-dv-blocks", "dV is kept in the input type between blocks of 32 queries",
      ATTNCHECK_PRECISION_PARTIALS));
  catalogue.add(attention_variant<RoundedKeyBlocks>(
      "rounded-key-blocks", "O and dQ are kept in the input type between blocks of 32 keys",
      ATTNCHECK_PRECISION_PARTIALS | ATTNCHECK_PRECISION_OUT_PARTIALS));
  catalogue.add(only_for_types(
      ATTNCHECK_FP32, attention_variant<Tf32<rounded_to_tf32>>("tf32", "float32 operands are rounded to TF32",
                                                               ATTNCHECK_PRECISION_TF32)));
  catalogue.add(
      only_for_types(ATTNCHECK_FP32,
                     attention_variant<Tf32<truncated_to_tf32>>(
                         "tf32-truncated", "float32 operands are cut to TF32, with no conversion instruction",
                         ATTNCHECK_PRECISION_TF32)));
  catalogue.add(attention_variant<RoundedDelta>(
      "rounded-delta", "Delta and its products are rounded to the input type", ATTNCHECK_PRECISION_DELTA));
}

}  // namespace attncheck::kernels
