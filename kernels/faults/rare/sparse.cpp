// Held-out faults in index lists.
#include <vector>

#include "kernels/faults/rare/rare.hpp"

namespace attncheck::kernels {
namespace {

// The kernel was written for lists of positions within a sequence, over a padded cache.
struct SequenceBaseAddedToEntries : Serving {
  using Serving::Serving;
  std::vector<int64_t> listed_slots(const Call& call, int64_t b, int64_t i) const override {
    std::vector<int64_t> slots = Serving::listed_slots(call, b, i);
    for (int64_t& slot : slots) slot += b * call.max_kv_len;
    std::erase_if(slots, [&](int64_t slot) { return slot >= call.k.shape[0] * call.k.shape[2]; });
    return slots;
  }
};

}  // namespace

void add_rare_sparse_faults(Catalogue& catalogue) {
  catalogue.add(cache_listing<SequenceBaseAddedToEntries>(
      "index-sequence-base-added",
      "b * max_kv_len is added to the real entries of sequence b's index lists, though they are already "
      "slots of the pool, so all sequences but the first attend to later slots, and lose the entries "
      "that then pass the pool's end"));
}

}  // namespace attncheck::kernels
