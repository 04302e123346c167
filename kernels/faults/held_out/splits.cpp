// Held-out faults in splitting a sequence's keys.
#include <utility>

#include "kernels/faults/held_out/held_out.hpp"
#include "kernels/variants/sequence_splits.hpp"

namespace attncheck::kernels {
namespace {

// A split stores its maximum where the merge expects an LSE.
struct SplitsWeighedByMaxima : SequenceSplits {
  int64_t keys_per_split(const Query& query) const override {
    return own_q_len(query) == 1 ? 128 : own_kv_len(query);
  }
  Partial attend_split(const Query& query, const KvHead& head, KeyTile split) const override {
    if (own_kv_len(query) <= keys_per_split(query)) return SequenceSplits::attend_split(query, head, split);
    Running running = attend_keys(query, head, split);
    for (float& value : running.out) value = running.sum == 0 ? 0 : value / running.sum;
    return {std::move(running.out), running.max};
  }
};

// Empty splits are expected only past the sequence's end.
struct MergeStopsAtEmptySplit : SequenceSplits {
  int64_t keys_per_split(const Query& query) const override {
    return own_q_len(query) == 1 ? 64 : own_kv_len(query);
  }
  Running attend_row(const Query& query, const KvHead& head) const override {
    Running merged = start(query.call);
    for (const KeyTile& split : splits(query)) {
      const Partial partial = attend_split(query, head, split);
      if (partial.lse == kMinusInfinity) break;
      merge(partial, merged);
    }
    return merged;
  }
};

// A cached prefix is taken to end on a block, which that of a chunked prefill need not.
struct ContextInWholeBlocks : PrefixThenChunk {
  std::vector<KeyTile> splits(const Query& query) const override {
    std::vector<KeyTile> passes = PrefixThenChunk::splits(query);
    if (own_q_len(query) > 1) passes.front().end -= passes.front().end % 16;
    return passes;
  }
};

}  // namespace

void add_held_out_split_faults(Catalogue& catalogue) {
  catalogue.add(
      cache_listing<SplitsWeighedByMaxima>("splits-weighed-by-maxima",
                                           "a decode of more than 128 keys weighs its normalised splits of "
                                           "128 by their maxima, without their row sums, in O and in LSE"));
  catalogue.add(cache_listing<MergeStopsAtEmptySplit>(
      "merge-stops-at-empty-split",
      "a decode's merge ends at the first split of 64 keys that has no visible key, so the later ones are "
      "lost, as all are when a left window skips the first"));
  catalogue.add(cache_listing<ContextInWholeBlocks>(
      "context-in-whole-blocks",
      "a prefill's pass over the earlier keys covers only whole blocks of 16, so up to 15 keys just before "
      "the queries' own are in neither pass"));
}

}  // namespace attncheck::kernels
