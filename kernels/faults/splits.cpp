// Splitting each sequence's keys, and merging the partial results.
#include <algorithm>
#include <bit>
#include <numbers>
#include <utility>
#include <vector>

#include "kernels/faults/faults.hpp"
#include "kernels/variants/sequence_splits.hpp"

namespace attncheck::kernels {
namespace {

// There are always enough splits for max_kv_len, and one that starts past the sequence divides 0 by 0.
struct EmptySplitDivides : SequenceSplits {
  std::vector<KeyTile> splits(const Query& query) const override {
    std::vector<KeyTile> found = SequenceSplits::splits(query);
    const int64_t keys = own_kv_len(query);
    if (keys > 0 && std::ssize(found) < ceil_div(query.call.max_kv_len, 64)) found.push_back({keys, keys});
    return found;
  }
  int64_t keys_per_split(const Query& /*query*/) const override { return 64; }
  Partial attend_split(const Query& query, const KvHead& head, KeyTile split) const override {
    if (split.first < split.end) return SequenceSplits::attend_split(query, head, split);
    Running running = attend_keys(query, head, split);
    for (float& value : running.out) value /= running.sum;
    return {running.out, log_sum_exp(running)};
  }
  void merge(const Partial& partial, Running& merged) const override {
    if (partial.lse == kMinusInfinity) add_scaled(merged.out, 0, partial.out);
    SequenceSplits::merge(partial, merged);
  }
};

struct DecodeRemainderDropped : SequenceSplits {
  std::vector<KeyTile> splits(const Query& query) const override {
    const int64_t keys = own_kv_len(query);
    if (own_q_len(query) > 1 || keys < 256) return {{0, keys}};
    std::vector<KeyTile> found(4);
    for (int64_t n = 0; n < 4; ++n) found[n] = {n * (keys / 4), (n + 1) * (keys / 4)};
    return found;
  }
};

struct SinkInBothPasses : PrefixThenChunk {
  Partial attend_split(const Query& query, const KvHead& head, KeyTile split) const override {
    if (!present(query.call.sinks) || split.first == split.end)
      return PrefixThenChunk::attend_split(query, head, split);
    Running running = attend_keys(query, head, split);
    Flash::add_sink(query, running);
    for (float& value : running.out) value /= running.sum;
    return {running.out, log_sum_exp(running)};
  }
  void add_sink(const Query& query, Running& running) const override {
    if (own_kv_len(query) == 0) Flash::add_sink(query, running);
  }
};

// The two passes are kernels of different libraries.
struct PrefixLseInBase2 : PrefixThenChunk {
  Partial attend_split(const Query& query, const KvHead& head, KeyTile split) const override {
    Partial partial = PrefixThenChunk::attend_split(query, head, split);
    if (split.end <= own_kv_len(query) - own_q_len(query)) partial.lse *= std::numbers::log2e_v<float>;
    return partial;
  }
};

// The pass over the prefix has no mask, since causality never hides it.
struct PrefixIgnoresWindow : PrefixThenChunk {
  Partial attend_split(const Query& query, const KvHead& head, KeyTile split) const override {
    Query unmasked = query;
    if (split.end <= own_kv_len(query) - own_q_len(query)) unmasked.reach.lowest = 0;
    return PrefixThenChunk::attend_split(unmasked, head, split);
  }
};

struct LoadsBeforeWindow : Serving {
  using Serving::Serving;
  int64_t first_key(const Call& /*call*/, int64_t /*b*/) const override { return 0; }
};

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

struct DecodeSplitsOf64Keys : SequenceSplits {
  int64_t keys_per_split(const Query& query) const override {
    return own_q_len(query) == 1 ? 64 : own_kv_len(query);
  }
};

struct SplitTreeNeedsPowerOfTwo : DecodeSplitsOf64Keys {
  std::vector<KeyTile> splits(const Query& query) const override {
    std::vector<KeyTile> found = SequenceSplits::splits(query);
    found.resize(std::bit_floor(found.size()));
    return found;
  }
};

struct SplitScratchAlwaysFp16 : DecodeSplitsOf64Keys {
  Partial attend_split(const Query& query, const KvHead& head, KeyTile split) const override {
    Partial partial = SequenceSplits::attend_split(query, head, split);
    if (own_kv_len(query) <= keys_per_split(query)) return partial;
    for (float& value : partial.out) value = rounded(ATTNCHECK_FP16, value);
    return partial;
  }
};

// A split past the sequence's end leaves without marking its slot as empty.
struct IdleSplitsKeepScratch : DecodeSplitsOf64Keys {
  void forward(const Call& call, attncheck_context& context) const override {
    scratch.assign(static_cast<size_t>(call.q.shape[1]), {});
    SequenceSplits::forward(call, context);
  }
  Running attend_row(const Query& query, const KvHead& head) const override {
    if (own_q_len(query) != 1 || is_padding_query(query.call, query.b, query.i))
      return SequenceSplits::attend_row(query, head);
    const std::vector<KeyTile> own = splits(query);
    std::vector<Partial>& slots = scratch[query.h];
    slots.resize(std::max(slots.size(), own.size()));
    for (size_t n = 0; n < own.size(); ++n) slots[n] = attend_split(query, head, own[n]);
    Running merged = start(query.call);
    for (const Partial& partial : slots) merge(partial, merged);
    return merged;
  }
  mutable std::vector<std::vector<Partial>> scratch;  // by head and split
};

// The sink belongs to the merge, so that it counts once.
struct LoneSplitBypassesSink : DecodeSplitsOf64Keys {
  void add_sink(const Query& query, Running& running) const override {
    if (own_q_len(query) != 1 || splits(query).size() != 1) Flash::add_sink(query, running);
  }
};

}  // namespace

void add_split_faults(Catalogue& catalogue) {
  catalogue.add(cache_listing<EmptySplitDivides>(
      "empty-split-nan",
      "a split past the end of a sequence shorter than max_kv_len gives NaN, which is merged"));
  catalogue.add(cache_listing<DecodeRemainderDropped>(
      "decode-splits-lose-remainder",
      "a decode of 256 keys or more has four equal splits, and loses the remainder"));
  catalogue.add(cache_listing<SinkInBothPasses>(
      "sink-in-prefix-and-chunk",
      "the pass over the earlier keys and that over the queries' own both count the sink"));
  catalogue.add(cache_listing<PrefixLseInBase2>(
      "prefix-lse-in-base-2", "the LSE of the earlier keys is in base 2, and is merged as if in base e"));
  catalogue.add(cache_listing<PrefixIgnoresWindow, LoadsBeforeWindow>(
      "prefix-ignores-window",
      "the window is applied to the queries' own keys, but not to the earlier ones"));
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
  catalogue.add(cache_listing<SplitTreeNeedsPowerOfTwo>(
      "split-tree-needs-power-of-two",
      "a decode's splits of 64 keys are merged by a tree that covers only the power of two at or below their "
      "number, so the later splits are lost from O and LSE, as the third of three is"));
  catalogue.add(cache_listing<SplitScratchAlwaysFp16>(
      "split-scratch-always-fp16",
      "a decode of more than 64 keys stores the O of its splits of 64 in FP16 whatever the inputs' type, "
      "which is too coarse for float32, and overflows or underflows for BF16; LSE is right"));
  catalogue.add(cache_listing<IdleSplitsKeepScratch>(
      "idle-splits-keep-scratch",
      "a batch's decodes use one scratch for their splits of 64 keys in turn, and the merge reads all of "
      "its slots, so a decode with fewer splits than an earlier one also merges that one's later splits "
      "into its O and LSE"));
  catalogue.add(cache_listing<LoneSplitBypassesSink>(
      "lone-split-bypasses-sink",
      "a decode of 1 to 64 keys has a single split and skips the merge, which is where the sink is "
      "added, so the sink is missing from its O and LSE"));
}

}  // namespace attncheck::kernels
