#include "reference/masks.hpp"

#include <cstring>

namespace attncheck {

KeyRange positions_in_reach(const AttentionProblem& p, Index b, Index i) {
  if (!p.q_positions.empty() && p.q_positions[i] < 0) return {};
  const Index position = query_position(p, i);
  Index lowest = 0;
  Index highest = std::numeric_limits<int32_t>::max();
  if (p.causal) highest = std::max(position, p.prefix - 1);
  if (p.window_left) lowest = std::max(lowest, position - *p.window_left);
  if (p.window_right) highest = std::min(highest, position + *p.window_right);
  if (!p.kv_lens.empty()) highest = std::min<Index>(highest, p.kv_lens[b] - 1);
  return {lowest, highest + 1};
}

KeyRange visible_keys(const AttentionProblem& p, Index b, Index h, Index i, std::span<uint8_t> visible) {
  const Index keys = p.k.rows();
  uint8_t* const seen = visible.data();
  const KeyRange reach = positions_in_reach(p, b, i);
  KeyRange range{0, keys};
  std::memset(seen, 0, visible.size());
  if (p.kv_positions.empty()) {
    range.first = std::min(reach.first, keys);
    range.end = std::clamp(reach.end, range.first, keys);
    std::memset(seen + range.first, 1, static_cast<size_t>(range.size()));
  } else {
    for (Index n = 0; n < keys; ++n)
      seen[n] = reach.first <= p.kv_positions[n] && p.kv_positions[n] < reach.end;
  }

  const auto [first, end] = range;
  if (!p.q_segments.empty()) {
    const int32_t id = p.q_segments(b, 0, 0, i);
    const int32_t* ids = p.kv_segments.row(b, 0, 0);
    for (Index n = first; n < end; ++n) seen[n] &= static_cast<uint8_t>(ids[n] == id);
  }
  if (!p.mask.empty()) {
    const uint8_t* mask = p.mask.row(b, h, i);
    for (Index n = first; n < end; ++n) seen[n] &= static_cast<uint8_t>(mask[n] != 0);
  }
  if (!p.bias.empty()) {
    const float* bias = p.bias.row(b, h, i);
    for (Index n = first; n < end; ++n) seen[n] &= static_cast<uint8_t>(bias[n] > -kInfinity);
  }

  while (range.size() > 0 && seen[range.first] == 0) ++range.first;
  while (range.size() > 0 && seen[range.end - 1] == 0) --range.end;
  return range;
}

Tensor<uint8_t> keys_in_use(const AttentionProblem& p) {
  Tensor<uint8_t> used({p.k.batch(), p.k.heads(), 1, p.k.rows()});
  std::vector<uint8_t> visible(static_cast<size_t>(p.k.rows()));
  for_each_row(p.q.shape(), [&](Index b, Index h, Index i) {
    const auto [first, end] = visible_keys(p, b, h, i, visible);
    uint8_t* const row = used.row(b, h / p.group(), 0);
    const uint8_t* const seen = visible.data();
    for (Index n = first; n < end; ++n) row[n] |= seen[n];
  });
  return used;
}

Tensor<uint8_t> empty_rows(const AttentionProblem& p) {
  Tensor<uint8_t> empty(p.lse_shape());
  std::vector<uint8_t> visible(static_cast<size_t>(p.k.rows()));
  for_each_row(p.q.shape(), [&](Index b, Index h, Index i) {
    empty(b, h, i, 0) = visible_keys(p, b, h, i, visible).size() == 0;
  });
  return empty;
}

}  // namespace attncheck
