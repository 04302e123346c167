#include <algorithm>

#include "kernels/cpu/flash.hpp"

namespace attncheck::kernels {

void add_scaled(std::span<float> to, float weight, std::span<const float> from) {
#pragma omp simd
  for (size_t c = 0; c < to.size(); ++c) to[c] = std::fma(weight, from[c], to[c]);
}

Running Flash::start(const Call& call) const {
  return {kMinusInfinity, 0, std::vector<float>(static_cast<size_t>(call.v.shape[3]))};
}

void Flash::raise_max(Running& running, float tile_max) const {
  if (!(tile_max > running.max)) return;
  const float shrink = exponential(running.max - tile_max);
  running.max = tile_max;
  running.sum *= shrink;
  for (float& value : running.out) value *= shrink;
}

void Flash::accumulate(const Query& query, const KvHead& head, KeyTile tile, std::span<const float> scores,
                       Running& running) const {
  for (int64_t n = tile.first; n < tile.end; ++n) {
    const float score = scores[n - tile.first];
    if (score == kMinusInfinity) continue;
    const float weight = exponential(score - running.max);
    running.sum += weight;
    add_scaled(running.out, as_operand(query.call, weight), head.v[n]);
  }
}

void Flash::attend_tile(const Query& query, const KvHead& head, KeyTile tile, std::vector<float>& scores,
                        Running& running) const {
  scores.clear();
  for (int64_t n = tile.first; n < tile.end; ++n)
    scores.push_back(sees(query, n) ? score(query, n, dot(query.q, head.k[n])) : hidden_score());
  raise_max(running, std::ranges::max(scores));
  accumulate(query, head, tile, scores, running);
}

float Flash::log_sum_exp(const Running& running) const {
  return running.sum == 0 ? kMinusInfinity : running.max + std::log(running.sum);
}

void Flash::finish(const Query& query, Running& running) const {
  const Call& call = query.call;
  if (present(call.sinks)) add_sink(query, running);
  const float inverse = running.sum == 0 ? 0 : 1 / running.sum;
  for (float& value : running.out) value *= inverse;
  store_row(call.out, query.b, query.h, query.i, running.out);
  if (present(call.lse))
    store_element(call.lse, row_start(call.lse, query.b, query.h, query.i), log_sum_exp(running));
}

void Flash::forward_head(const Call& call, int64_t b, int64_t h) const {
  const KvHead head = load_kv_head(call, b, kv_head_of(call, h));
  const std::vector<KeyTile> tiles = key_tiles(call);
  std::vector<float> scores;
  for (int64_t first = 0; first < call.q.shape[2]; first += query_tile()) {
    std::vector<std::pair<Query, Running>> rows;
    for (int64_t i = first; i < std::min(call.q.shape[2], first + query_tile()); ++i)
      rows.emplace_back(load_query(call, b, h, i), start(call));
    for (const KeyTile& tile : tiles) {
      for (auto& [query, running] : rows) {
        if (!skips(query, tile)) attend_tile(query, head, tile, scores, running);
      }
    }
    for (auto& [query, running] : rows) finish(query, running);
  }
}

void Flash::forward(const Call& call, attncheck_context& /*context*/) const {
  for (int64_t b = 0; b < call.q.shape[0]; ++b) {
    for (int64_t h = 0; h < call.q.shape[1]; ++h) forward_head(call, b, h);
  }
}

}  // namespace attncheck::kernels
