// The bias's gradient, as a pass of its own that computes P and dP again.
#include "kernels/cpu/flash.hpp"

namespace attncheck::kernels {

// The bias is added after the scale and the softcap, so neither has a part in this.
float Flash::bias_gradient(const Query& /*query*/, const QueryGradient& gradient, const Pair& pair) const {
  return pair.p * (pair.dp - gradient.delta);
}

void Flash::add_bias_row(const Query& query, const KvHead& head, std::span<float> sums) const {
  const QueryGradient gradient = start_gradient(query);
  for (int64_t n = 0; n < std::ssize(sums); ++n) {
    if (!sees(query, n)) continue;
    const float product = dot(query.q, head.k[n]);
    const Pair pair{n, product, probability(query, gradient, n, product), dot(gradient.d_out, head.v[n])};
    sums[n] += bias_gradient(query, gradient, pair);
  }
}

void Flash::store_bias_row(const Query& query, std::span<const float> sums) const {
  store_row(query.call.d_bias, query.b, query.h, query.i, sums);
}

void Flash::store_bias_gradient(const Call& call, BiasSums& sums) const {
  for (int64_t b = 0; b < call.d_bias.shape[0]; ++b) {
    for (int64_t h = 0; h < call.d_bias.shape[1]; ++h) {
      for (int64_t i = 0; i < call.d_bias.shape[2]; ++i)
        store_bias_row(place_query(call, b, h, i), sums.row(b, h, i));
    }
  }
}

void Flash::backward_bias(const Call& call) const {
  BiasSums sums(call.d_bias);
  for (int64_t b = 0; b < call.q.shape[0]; ++b) {
    for (int64_t h = 0; h < call.q.shape[1]; ++h) {
      const KvHead head = load_kv_head(call, b, kv_head_of(call, h));
      for (int64_t i = 0; i < call.q.shape[2]; ++i) {
        if (!is_padding_query(call, b, i)) add_bias_row(load_query(call, b, h, i), head, sums.row(b, h, i));
      }
    }
  }
  store_bias_gradient(call, sums);
}

}  // namespace attncheck::kernels
