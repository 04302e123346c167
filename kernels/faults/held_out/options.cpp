// Held-out faults in options and masks.
#include <algorithm>

#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

struct CausalWithoutDiagonal : Flash {
  Interval reach(const Query& query) const override {
    Interval keys = Flash::reach(query);
    if (query.call.causal != 0)
      keys.highest = std::min(keys.highest, std::max(query.position, query.call.prefix) - 1);
    return keys;
  }
};

// A boolean mask takes the path of an additive one.
struct MaskAddedAsNumbers : Flash {
  static bool is_added(const Call& call) { return present(call.mask) && !present(call.q_positions); }
  bool mask_allows(const Query& query, int64_t n) const override {
    return is_added(query.call) || Flash::mask_allows(query, n);
  }
  float score(const Query& query, int64_t n, float product) const override {
    const float value = Flash::score(query, n, product);
    return is_added(query.call) && Flash::mask_allows(query, n) ? value + 1 : value;
  }
};

// The offset is subtracted from the key's index, which is right for the causal test alone.
struct PrefixMovesWithAlignment : Launcher {
  Call arguments(Call call) const override {
    if (call.prefix > 0 && !present(call.q_positions))
      call.prefix = std::max<int64_t>(0, call.prefix + call.q_offset);
    return call;
  }
};

// Batch and heads are one axis, and the lengths are widened to it by repeat() for repeat_interleave().
struct KvLensTiledOverHeads : Flash {
  Interval reach(const Query& query) const override {
    const Call& call = query.call;
    if (present(call.q_positions)) return Flash::reach(query);
    const int64_t row = (query.b * call.q.shape[1] + query.h) % call.q.shape[0];
    return Flash::reach({call, row, query.h, query.i, query.position});
  }
};

}  // namespace

void add_held_out_option_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<CausalWithoutDiagonal>(
      "causal-without-diagonal",
      "the causal mask tests j < p and not j <= p, in both passes, so a query does not see the key at "
      "its own position unless that is in the prefix"));
  catalogue.add(cpu_listing<MaskAddedAsNumbers>(
      "mask-added-as-numbers",
      "on one device, the mask's 1 and 0 are added to the scores as a bias is, in both passes, so it "
      "hides no key, and only raises the scores of those that it allows by 1"));
  catalogue.add(cpu_listing<PrefixMovesWithAlignment>(
      "prefix-moves-with-alignment",
      "on one device, the prefix is compared with a key's index minus the bottom-right offset, in both "
      "passes, so it is kv_len - q_len keys too long, or too short when there are more queries than keys"));
  catalogue.add(cpu_listing<KvLensTiledOverHeads>(
      "kv-lens-tiled-over-heads",
      "on one device, kv_lens is tiled over the heads and not repeated for each, in both passes, so head "
      "h of batch row b gets the length of row (b * H + h) mod B"));
}

}  // namespace attncheck::kernels
