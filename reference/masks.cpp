#include "reference/masks.hpp"

#include <algorithm>
#include <cstring>

namespace attncheck {
namespace {

bool heads_differ(const AttentionProblem& p) { return p.mask.heads() > 1 || p.bias.heads() > 1; }

void repeat_first_head(Tensor<uint8_t>& flags) {
  for_each_row({flags.batch(), flags.heads() - 1, 1, 1}, [&](Index b, Index h, Index /*i*/) {
    std::copy_n(flags.row(b, 0, 0), flags.rows() * flags.columns(), flags.row(b, h + 1, 0));
  });
}

}  // namespace

KeyRange positions_in_reach(const AttentionProblem& p, Index b, Index i) {
  if (!p.q_positions.empty() && p.q_positions[i] < 0) return {};
  if (!p.q_lens.empty() && i >= p.q_lens[b]) return {};
  const Index position = query_position(p, b, i);
  Index lowest = 0;
  Index highest = std::numeric_limits<int32_t>::max();
  if (p.causal) highest = std::max(position, p.prefix - 1);
  if (p.window_left) lowest = std::max(lowest, position - *p.window_left);
  if (p.window_right) highest = std::min(highest, position + *p.window_right);
  if (!p.kv_lens.empty()) highest = std::min<Index>(highest, p.kv_lens[b] - 1);
  return {lowest, highest + 1};
}

KeyRange keys_in_reach(const AttentionProblem& p, Index b, Index i) {
  const Index keys = p.k.rows();
  if (!p.kv_positions.empty()) return {0, keys};
  const KeyRange reach = positions_in_reach(p, b, i);
  const Index first = std::min(reach.first, keys);
  return {first, std::clamp(reach.end, first, keys)};
}

KeyRange visible_keys(const AttentionProblem& p, Index b, Index h, Index i, std::span<uint8_t> visible,
                      std::optional<KeyRange> among) {
  uint8_t* const seen = visible.data();
  const KeyRange cleared = among.value_or(KeyRange{0, std::ssize(visible)});
  std::memset(seen + cleared.first, 0, static_cast<size_t>(cleared.size()));
  const KeyRange range = common_keys(keys_in_reach(p, b, i), cleared);
  if (p.kv_positions.empty()) {
    std::memset(seen + range.first, 1, static_cast<size_t>(range.size()));
  } else {
    const KeyRange reach = positions_in_reach(p, b, i);
    for (Index n = range.first; n < range.end; ++n)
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

  const auto* const first_seen = static_cast<uint8_t*>(std::memchr(seen + first, 1, range.size()));
  if (first_seen == nullptr) return {};
  const auto* const last_seen = static_cast<uint8_t*>(memrchr(seen + first, 1, range.size()));
  return {first_seen - seen, last_seen + 1 - seen};
}

Tensor<uint8_t> keys_in_use(const AttentionProblem& p) {
  Tensor<uint8_t> used({p.k.batch(), p.k.heads(), 1, p.k.rows()});
  std::vector<uint8_t> visible(static_cast<size_t>(p.k.rows()));
  const Index heads = heads_differ(p) ? p.q.heads() : 1;
  for_each_row({p.q.batch(), heads, p.q.rows(), 1}, [&](Index b, Index h, Index i) {
    const auto [first, end] = visible_keys(p, b, h, i, visible, keys_in_reach(p, b, i));
    uint8_t* const row = used.row(b, h / p.group(), 0);
    const uint8_t* const seen = visible.data();
    for (Index n = first; n < end; ++n) row[n] |= seen[n];
  });
  if (heads == 1) repeat_first_head(used);
  return used;
}

Tensor<uint8_t> empty_rows(const AttentionProblem& p) {
  Tensor<uint8_t> empty(p.lse_shape());
  std::vector<uint8_t> visible(static_cast<size_t>(p.k.rows()));
  const Index heads = heads_differ(p) ? p.q.heads() : 1;
  for_each_row({p.q.batch(), heads, p.q.rows(), 1}, [&](Index b, Index h, Index i) {
    empty(b, h, i, 0) =
        i < p.q_len(b) && visible_keys(p, b, h, i, visible, keys_in_reach(p, b, i)).size() == 0;
  });
  if (heads == 1) repeat_first_head(empty);
  return empty;
}

}  // namespace attncheck
