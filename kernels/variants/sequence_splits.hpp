// Splits of the keys that follow each sequence's own length. Variants and planted faults both build on them.
#pragma once

#include "kernels/variants/row_by_row.hpp"

namespace attncheck::kernels {

inline int64_t own_q_len(const Query& query) {
  const Call& call = query.call;
  return present(call.q_lens) ? integer_at(call.q_lens, query.b) : call.q.shape[2];
}

inline int64_t own_kv_len(const Query& query) {
  const Call& call = query.call;
  return present(call.kv_lens) ? integer_at(call.kv_lens, query.b) : call.k.shape[2];
}

class SequenceSplits : public SplitKv {
 protected:
  virtual int64_t keys_per_split(const Query& query) const { return split_length(own_kv_len(query)); }

  virtual std::vector<KeyTile> splits(const Query& query) const {
    std::vector<KeyTile> found;
    const int64_t keys = own_kv_len(query), length = keys_per_split(query);
    for (int64_t first = 0; first < keys; first += length)
      found.push_back({first, std::min(keys, first + length)});
    return found;
  }

  Running attend_row(const Query& query, const KvHead& head) const override {
    Running merged = start(query.call);
    if (is_padding_query(query.call, query.b, query.i)) return merged;
    for (const KeyTile& split : splits(query)) merge(attend_split(query, head, split), merged);
    return merged;
  }
};

// One pass over the keys that were cached before this call, and one over those that came with its queries.
struct PrefixThenChunk : SequenceSplits {
  std::vector<KeyTile> splits(const Query& query) const override {
    const int64_t keys = own_kv_len(query), prefix = std::max<int64_t>(0, keys - own_q_len(query));
    return {{0, prefix}, {prefix, keys}};
  }
};

}  // namespace attncheck::kernels
