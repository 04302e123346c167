// Held-out faults in splits of the keys.
#include <algorithm>
#include <vector>

#include "kernels/faults/held_out/held_out.hpp"
#include "kernels/variants/sequence_splits.hpp"

namespace attncheck::kernels {
namespace {

struct DecodeSplitsOf64Keys : SequenceSplits {
  int64_t keys_per_split(const Query& query) const override {
    return own_q_len(query) == 1 ? 64 : own_kv_len(query);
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

void add_held_out_split_faults(Catalogue& catalogue) {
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
