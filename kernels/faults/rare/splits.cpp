// Held-out faults in splits of the keys.
#include <algorithm>

#include "kernels/faults/rare/rare.hpp"
#include "kernels/variants/sequence_splits.hpp"

namespace attncheck::kernels {
namespace {

// The early exit should test the split's last key.
struct SplitSkippedByFirstKey : SequenceSplits {
  int64_t keys_per_split(const Query& query) const override {
    return own_q_len(query) == 1 ? 64 : own_kv_len(query);
  }
  Partial attend_split(const Query& query, const KvHead& head, KeyTile split) const override {
    if (own_q_len(query) == 1 && split.first < query.reach.lowest) split.end = split.first;
    return SequenceSplits::attend_split(query, head, split);
  }
};

// Each split is masked as if its keys were the whole sequence.
struct CausalAlignedToEachSplit : SequenceSplits {
  static bool is_split(const Query& query) {
    return query.call.per_sequence != 0 && own_q_len(query) >= 2 && own_q_len(query) <= 8;
  }
  int64_t keys_per_split(const Query& query) const override {
    return is_split(query) ? 64 : own_kv_len(query);
  }
  Partial attend_split(const Query& query, const KvHead& head, KeyTile split) const override {
    Query own = query;
    if (is_split(query) && query.call.causal != 0) {
      const int64_t limit = std::max(split.end - own_q_len(query) + query.i, query.call.prefix - 1);
      own.reach.highest = std::min(own.reach.highest, limit);
    }
    return SequenceSplits::attend_split(own, head, split);
  }
};

}  // namespace

void add_rare_split_faults(Catalogue& catalogue) {
  catalogue.add(cache_listing<SplitSkippedByFirstKey>(
      "split-skipped-by-first-key",
      "each of a decode's splits of 64 keys counts as empty when its first key, and not its last, is "
      "before the left window, so the visible keys of a split that the window's start cuts are lost "
      "from O and LSE"));
  catalogue.add(cache_listing<CausalAlignedToEachSplit>(
      "causal-aligned-to-each-split",
      "under per-sequence alignment, a sequence of 2 to 8 queries has splits of 64 keys, each of which "
      "aligns the causal mask to its own end, so query i loses the last q_len - 1 - i keys of every "
      "split and not only of the last, but for those in the prefix"));
}

}  // namespace attncheck::kernels
