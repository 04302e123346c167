#include "kernels/cpu/vector/query_block.hpp"

#include <algorithm>

namespace attncheck::kernels {

void QueryBlock::open(std::span<const Query> queries) {
  queries_ = queries;
  scale_ = call().scale;
  softcap_ = call().softcap;
  reach_ = {INT32_MAX, -1};
  lowest_ = {};
  highest_.fill(LaneIntegers{} - 1);
  for (int64_t n = 0; n < std::ssize(queries); ++n) {
    const Query& query = queries[n];
    positions_[n] = static_cast<double>(query.position);
    if (present(call().alibi_slopes)) slopes_[n] = load_element(call().alibi_slopes, query.h);
    const int64_t lowest = query.reach.lowest, highest = std::min<int64_t>(query.reach.highest, INT32_MAX);
    if (highest < lowest) continue;
    reach_ = {std::min(reach_.lowest, lowest), std::max(reach_.highest, highest)};
    lowest_[n / kLanes][n % kLanes] = static_cast<int32_t>(lowest);
    highest_[n / kLanes][n % kLanes] = static_cast<int32_t>(highest);
    if (const attncheck_tensor& ids = call().q_segments; present(ids))
      segments_[n / kLanes][n % kLanes] = integer_at(ids, query.b * ids.stride[0] + query.i);
  }
}

KeyTile QueryBlock::key_range() const {
  const int64_t keys = call().k.shape[2];
  if (present(call().kv_positions)) return {0, keys};
  return {reach_.lowest, std::min(keys, reach_.highest + 1)};
}

void QueryBlock::load(const attncheck_tensor& tensor, Panel& rows) const {
  rows.reshape(lanes(), tensor.shape[3]);
  for (int64_t n = 0; const Query& query : queries_)
    load_floats(tensor, row_start(tensor, query.b, query.h, query.i), tensor.shape[3], rows[n++]);
  std::fill(rows[std::ssize(queries_)], rows[lanes()], 0.0F);
}

void QueryBlock::store(const attncheck_tensor& tensor, const Panel& rows) const {
  for (int64_t n = 0; const Query& query : queries_)
    store_floats(tensor, row_start(tensor, query.b, query.h, query.i), rows[n++]);
}

void QueryBlock::load_bias_and_mask(KeyTile tile) {
  const attncheck_tensor &bias = call().bias, &mask = call().mask;
  const int64_t keys = tile.end - tile.first;
  if (!present(bias) && !present(mask)) return addends_.make_zeros(keys, lanes());

  by_query_.make_zeros(lanes(), keys);
  for (int64_t n = 0; const Query& query : queries_) {
    const auto start = [&](const attncheck_tensor& table) {
      return row_start(table, query.b, query.h, query.i) + tile.first * table.stride[3];
    };
    float* const row = by_query_[n++];
    if (present(bias)) load_floats(bias, start(bias), keys, row);
    if (!present(mask)) continue;
    const uint8_t* __restrict const allows = static_cast<const uint8_t*>(mask.data) + start(mask);
    for (int64_t key = 0, stride = mask.stride[3]; key < keys; ++key)
      row[key] = allows[key * stride] != 0 ? row[key] : kMinusInfinity;
  }
  addends_.make_transpose(by_query_);
}

void QueryBlock::subtract_alibi(int64_t row, int32_t key_position) {
  float* const addends = addends_[row];
  for (int64_t lane = 0, end = lanes(); lane < end; ++lane)
    addends[lane] -= slopes_[lane] * static_cast<float>(std::abs(positions_[lane] - key_position));
}

Keys QueryBlock::find_seen(KeyTile tile) {
  load_bias_and_mask(tile);
  const attncheck_tensor &positions = call().kv_positions, &ids = call().kv_segments;
  const bool has_segments = present(call().q_segments);
  const int64_t vectors = lanes() / kLanes;
  int64_t count = 0;
  for (int64_t key = tile.first; key < tile.end; ++key) {
    const int32_t position = present(positions) ? integer_at(positions, key) : static_cast<int32_t>(key);
    const int32_t segment = has_segments ? integer_at(ids, queries_[0].b * ids.stride[0] + key) : 0;
    const float* const given = addends_[key - tile.first];
    float* const kept = addends_[count];
    LaneIntegers is_seen{};
    for (int64_t v = 0; v < vectors; ++v) {
      const LaneIntegers allowed =
          (lowest_[v] <= position) & (position <= highest_[v]) & (segments_[v] == segment);
      const Lanes addend = allowed ? load_lanes(given + v * kLanes) : all_lanes(kMinusInfinity);
      store_lanes(kept + v * kLanes, addend);
      is_seen |= addend != kMinusInfinity;
    }
    if (!any_of(is_seen)) continue;
    if (present(call().alibi_slopes)) subtract_alibi(count, position);
    seen_[count++] = key;
  }
  return Keys(seen_).first(static_cast<size_t>(count));
}

}  // namespace attncheck::kernels
