// Held-out faults in splits of the keys.
#include <bit>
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

}  // namespace

void add_held_out_split_faults(Catalogue& catalogue) {
  catalogue.add(cache_listing<SplitTreeNeedsPowerOfTwo>(
      "split-tree-needs-power-of-two",
      "a decode's splits of 64 keys are merged by a tree that covers only the power of two at or below their "
      "number, so the later splits are lost from O and LSE, as the third of three is"));
  catalogue.add(cache_listing<SplitScratchAlwaysFp16>(
      "split-scratch-always-fp16",
      "a decode of more than 64 keys stores the O of its splits of 64 in FP16 whatever the inputs' type, "
      "which is too coarse for float32, and overflows or underflows for BF16; LSE is right"));
}

}  // namespace attncheck::kernels
