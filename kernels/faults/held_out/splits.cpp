// Held-out faults in splitting a sequence's keys.
#include "kernels/faults/held_out/held_out.hpp"
#include "kernels/variants/sequence_splits.hpp"

namespace attncheck::kernels {
namespace {

// The first split counts the sink, so that it counts once, but leaves early if it has nothing to do.
struct SinkLostWithFirstSplit : SequenceSplits {
  int64_t keys_per_split(const Query& /*query*/) const override { return 128; }
  void add_sink(const Query& query, Running& running) const override {
    if (query.reach.lowest < keys_per_split(query)) Flash::add_sink(query, running);
  }
};

// A split's last tile is masked by the sequence's end, and not by the split's.
struct SplitsRunToWholeTiles : SequenceSplits {
  int64_t keys_per_split(const Query& query) const override {
    const int64_t keys = own_kv_len(query);
    return ceil_div(keys, std::clamp<int64_t>(keys / 64, 1, 8));
  }
  Partial attend_split(const Query& query, const KvHead& head, KeyTile split) const override {
    split.end = std::min(own_kv_len(query), split.first + round_up(split.end - split.first, 16));
    return SequenceSplits::attend_split(query, head, split);
  }
};

// The first split writes the caller's LSE, as it does when it is alone, and the merge writes only O.
struct LseOfFirstSplit : SequenceSplits {
  int64_t keys_per_split(const Query& query) const override {
    return own_q_len(query) == 1 ? 128 : own_kv_len(query);
  }
  void finish(const Query& query, Running& running) const override {
    SequenceSplits::finish(query, running);
    const Call& call = query.call;
    if (present(call.lse) && first_lse)
      store_element(call.lse, row_start(call.lse, query.b, query.h, query.i), *first_lse);
    first_lse.reset();
  }
  Partial attend_split(const Query& query, const KvHead& head, KeyTile split) const override {
    Partial partial = SequenceSplits::attend_split(query, head, split);
    if (split.first == 0 && split.end < own_kv_len(query)) first_lse = partial.lse;
    return partial;
  }
  mutable std::optional<float> first_lse;
};

}  // namespace

void add_held_out_split_faults(Catalogue& catalogue) {
  catalogue.add(cache_listing<SinkLostWithFirstSplit>(
      "sink-lost-with-first-split",
      "the sink is counted in the first split of 128 keys, and is lost when a left window skips that split"));
  catalogue.add(
      cache_listing<SplitsRunToWholeTiles>("splits-run-to-whole-tiles",
                                           "from 128 keys on, each split runs on to a whole 16 keys, so the "
                                           "first keys of the next split count twice"));
  catalogue.add(cache_listing<LseOfFirstSplit>("lse-of-first-split",
                                               "a decode of more than 128 keys returns the LSE of its first "
                                               "split of 128, and not the merged one; O is right"));
}

}  // namespace attncheck::kernels
