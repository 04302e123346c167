// Which keys a query sees, and their scores.
#include <algorithm>

#include "kernels/cpu/flash.hpp"
#include "kernels/cpu/quick_tanh.hpp"

namespace attncheck::kernels {

int64_t Flash::query_position(const Call& call, int64_t i) const {
  return (present(call.q_positions) ? integer_at(call.q_positions, i) : i) + call.q_offset;
}

int64_t Flash::sequence_offset(const Call& call, int64_t b) const {
  return call.per_sequence != 0 ? integer_at(call.kv_lens, b) - integer_at(call.q_lens, b) : 0;
}

int64_t Flash::key_position(const Call& call, int64_t n) const {
  return present(call.kv_positions) ? integer_at(call.kv_positions, n) : n;
}

Interval Flash::reach(const Query& query) const {
  const Call& call = query.call;
  // Starting from 0 also leaves out padding keys, which stand at -1.
  Interval keys{0, INT32_MAX};
  if (call.causal != 0) keys.highest = std::max(query.position, call.prefix - 1);
  if (call.window_left >= 0) keys.lowest = std::max(keys.lowest, query.position - call.window_left);
  if (call.window_right >= 0) keys.highest = std::min(keys.highest, query.position + call.window_right);
  if (present(call.kv_lens))
    keys.highest = std::min<int64_t>(keys.highest, integer_at(call.kv_lens, query.b) - 1);
  return keys;
}

bool Flash::same_segment(const Query& query, int64_t n) const {
  const Call& call = query.call;
  return integer_at(call.q_segments, query.b * call.q_segments.stride[0] + query.i) ==
         integer_at(call.kv_segments, query.b * call.kv_segments.stride[0] + n);
}

int Flash::block_class(const Query& query, int64_t n) const {
  const Call& call = query.call;
  if (!present(call.block_map)) return ATTNCHECK_BLOCK_PARTIAL;
  const int64_t row = row_start(call.block_map, query.b, query.h, query.i / call.block_q);
  return static_cast<const uint8_t*>(call.block_map.data)[row + n / call.block_kv * call.block_map.stride[3]];
}

bool Flash::mask_allows(const Query& query, int64_t n) const {
  const int kind = block_class(query, n);
  if (kind != ATTNCHECK_BLOCK_PARTIAL) return kind == ATTNCHECK_BLOCK_FULL;
  const attncheck_tensor& mask = query.call.mask;
  return static_cast<const uint8_t*>(
             mask.data)[row_start(mask, query.b, query.h, query.i) + n * mask.stride[3]] != 0;
}

bool Flash::sees(const Query& query, int64_t n) const {
  const Call& call = query.call;
  const int64_t position = key_position(call, n);
  return query.reach.lowest <= position && position <= query.reach.highest &&
         (!present(call.q_segments) || same_segment(query, n)) &&
         (!present(call.mask) || mask_allows(query, n));
}

bool Flash::skips(const Query& query, KeyTile tile) const {
  const Call& call = query.call;
  if (query.reach.highest < query.reach.lowest) return true;
  if (!present(call.kv_positions)) return tile.first > query.reach.highest || tile.end <= query.reach.lowest;
  if (!present(call.block_map)) return false;
  for (int64_t block = tile.first / call.block_kv; block * call.block_kv < tile.end; ++block) {
    if (block_class(query, block * call.block_kv) != ATTNCHECK_BLOCK_EMPTY) return false;
  }
  return true;
}

float Flash::dot(std::span<const float> a, std::span<const float> b) const {
  // Separate sums, as a warp's lanes keep, let the compiler use vector instructions.
  using Lanes = float __attribute__((vector_size(32), aligned(4), may_alias));
  const auto products = [&](size_t c) {
    return *reinterpret_cast<const Lanes*>(&a[c]) * *reinterpret_cast<const Lanes*>(&b[c]);
  };
  Lanes lanes{};
  size_t c = 0;
  for (; c + 32 <= a.size(); c += 32)
    lanes += (products(c) + products(c + 8)) + (products(c + 16) + products(c + 24));
  for (; c + 8 <= a.size(); c += 8) lanes += products(c);
  using Half = float __attribute__((vector_size(16)));
  const Half half =
      Half{lanes[0], lanes[1], lanes[2], lanes[3]} + Half{lanes[4], lanes[5], lanes[6], lanes[7]};
  float sum = (half[0] + half[2]) + (half[1] + half[3]);
  for (; c < a.size(); ++c) sum = std::fma(a[c], b[c], sum);
  return sum;
}

float Flash::bias(const Query& query, int64_t n) const {
  const attncheck_tensor& table = query.call.bias;
  return load_element(table, row_start(table, query.b, query.h, query.i) + n * table.stride[3]);
}

float Flash::alibi(const Query& query, int64_t n) const {
  return load_element(query.call.alibi_slopes, query.h) *
         static_cast<float>(std::abs(query.position - key_position(query.call, n)));
}

float Flash::score(const Query& query, int64_t n, float dot) const {
  const Call& call = query.call;
  float value = scale(call) * dot;
  if (call.softcap > 0) value = call.softcap * quick_tanh(value / call.softcap);
  if (present(call.bias)) value += bias(query, n);
  if (present(call.alibi_slopes)) value -= alibi(query, n);
  return value;
}

}  // namespace attncheck::kernels
