// Which keys a query sees.
#pragma once

#include "reference/problem.hpp"

namespace attncheck {

// Where query 0 of batch row b stands, in the whole sequence.
inline Index first_query_position(const AttentionProblem& p, Index b) {
  return p.q_offset + (p.per_sequence ? p.kv_len(b) - p.q_len(b) : 0);
}

inline Index query_position(const AttentionProblem& p, Index b, Index i) {
  return (p.q_positions.empty() ? i : p.q_positions[i]) + first_query_position(p, b);
}

inline Index key_position(const AttentionProblem& p, Index n) {
  return p.kv_positions.empty() ? n : p.kv_positions[n];
}

struct KeyRange {
  Index first = 0, end = 0;
  Index size() const { return end - first; }
};

inline KeyRange common_keys(KeyRange a, KeyRange b) {
  const Index first = std::clamp(a.first, b.first, b.end);
  return {first, std::clamp(a.end, first, b.end)};
}

// The key positions that the causal mask, the prefix, the window and kv_lens together leave to query i.
KeyRange positions_in_reach(const AttentionProblem& p, Index b, Index i);

// A range of keys that holds all of those positions.
KeyRange keys_in_reach(const AttentionProblem& p, Index b, Index i);

// Sets visible[n] to whether query i sees key n, for all Sk keys, or only `among` some.
// Returns the range that holds the 1s.
KeyRange visible_keys(const AttentionProblem& p, Index b, Index h, Index i, std::span<uint8_t> visible,
                      std::optional<KeyRange> among = {});

// [B, Hkv, 1, Sk]: 1 where some query sees the key.
Tensor<uint8_t> keys_in_use(const AttentionProblem& p);

// [B, H, Sq, 1]: 1 where the query sees no key.
Tensor<uint8_t> empty_rows(const AttentionProblem& p);

}  // namespace attncheck
