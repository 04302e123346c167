#include <algorithm>

#include "kernels/cpu/flash.hpp"
#include "kernels/cpu/quick_tanh.hpp"

namespace attncheck::kernels {

float Flash::lse_gradient(const Query& query) const {
  const attncheck_tensor& d_lse = query.call.d_lse;
  return present(d_lse) ? load_element(d_lse, row_start(d_lse, query.b, query.h, query.i)) : 0;
}

QueryGradient Flash::start_gradient(const Query& query) const {
  const Call& call = query.call;
  std::vector<float> out(static_cast<size_t>(call.out.shape[3]));
  std::vector<float> d_out(out.size());
  load_row(call.out, query.b, query.h, query.i, out);
  load_row(call.d_out, query.b, query.h, query.i, d_out);
  const float delta = dot(d_out, out) - lse_gradient(query);
  const float lse = load_element(call.lse, row_start(call.lse, query.b, query.h, query.i));
  return {std::move(d_out), std::vector<float>(query.q.size()), lse, delta};
}

float Flash::probability(const Query& query, const QueryGradient& gradient, int64_t n, float dot) const {
  return gradient.lse == kMinusInfinity ? 0 : exponential(score(query, n, dot) - gradient.lse);
}

float Flash::score_slope(const Query& query, float dot) const {
  const Call& call = query.call;
  if (call.softcap == 0) return scale(call);
  const float capped = quick_tanh(scale(call) * dot / call.softcap);
  return scale(call) * (1 - capped * capped);
}

float Flash::score_gradient(const Query& query, const QueryGradient& gradient, const Pair& pair) const {
  return as_operand(query.call, pair.p * (pair.dp - gradient.delta) * score_slope(query, pair.dot));
}

void Flash::add_pair(const Query& query, const KvHead& head, const Pair& pair, QueryGradient& gradient,
                     KvHead& sums) const {
  const float ds = score_gradient(query, gradient, pair);
  add_scaled(gradient.dq, ds, head.k[pair.n]);
  add_scaled(sums.k[pair.n], ds, query.q);
  add_scaled(sums.v[pair.n], as_operand(query.call, pair.p), gradient.d_out);
}

void Flash::differentiate_tile(const Query& query, const KvHead& head, KeyTile tile, QueryGradient& gradient,
                               KvHead& sums) const {
  for (int64_t n = tile.first; n < tile.end; ++n) {
    if (!sees(query, n)) continue;
    const float product = dot(query.q, head.k[n]);
    add_pair(query, head,
             {n, product, probability(query, gradient, n, product), dot(gradient.d_out, head.v[n])}, gradient,
             sums);
  }
}

void Flash::backward_queries(const Call& call, int64_t b, int64_t h, int64_t first, int64_t end,
                             const KvHead& head, KvHead& sums) const {
  std::vector<std::pair<Query, QueryGradient>> rows;
  for (int64_t i = first; i < end; ++i) {
    Query query = load_query(call, b, h, i);
    QueryGradient gradient = start_gradient(query);
    rows.emplace_back(std::move(query), std::move(gradient));
  }
  for (const KeyTile& tile : key_tiles(call)) {
    for (auto& [query, gradient] : rows) {
      if (!skips(query, tile)) differentiate_tile(query, head, tile, gradient, sums);
    }
  }
  for (const auto& [query, gradient] : rows) store_row(call.dq, b, h, query.i, gradient.dq);
}

void Flash::backward_head(const Call& call, int64_t b, int64_t h, const KvHead& head, KvHead& sums) const {
  const int64_t queries = call.q.shape[2];
  for (int64_t first = 0; first < queries; first += query_tile()) {
    backward_queries(call, b, h, first, std::min(queries, first + query_tile()), head, sums);
  }
}

void Flash::store_key_gradients(const Call& call, int64_t b, int64_t kv_head, const KvHead& sums) const {
  for (int64_t n = 0; n < call.k.shape[2]; ++n) {
    store_row(call.dk, b, kv_head, n, sums.k[n]);
    store_row(call.dv, b, kv_head, n, sums.v[n]);
  }
}

void Flash::backward(const Call& call, attncheck_context& /*context*/) const {
  const int64_t keys = call.k.shape[2];
  std::vector<std::vector<int64_t>> groups(static_cast<size_t>(call.k.shape[1]));
  for (int64_t h = 0; h < call.q.shape[1]; ++h) groups[kv_head_of(call, h)].push_back(h);
  for (int64_t b = 0; b < call.q.shape[0]; ++b) {
    for (int64_t kv_head = 0; kv_head < std::ssize(groups); ++kv_head) {
      const KvHead head = load_kv_head(call, b, kv_head);
      KvHead sums{Rows(keys, call.k.shape[3]), Rows(keys, call.v.shape[3])};
      for (const int64_t h : groups[kv_head]) backward_head(call, b, h, head, sums);
      store_key_gradients(call, b, kv_head, sums);
    }
  }
  if (present(call.d_sinks)) backward_sinks(call);
  if (present(call.d_bias)) backward_bias(call);
}

}  // namespace attncheck::kernels
