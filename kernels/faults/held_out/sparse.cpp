// Held-out faults in index lists.
#include <vector>

#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

// The loader comes from a block-sparse kernel, whose neighbouring entries share a page.
struct IndexGroupsShareOnePage : Serving {
  using Serving::Serving;
  std::vector<int64_t> listed_slots(const Call& call, int64_t b, int64_t i) const override {
    const std::span<const int32_t> list = index_list(call, b, i);
    const int64_t page_size = call.k.shape[2];
    std::vector<int64_t> slots;
    for (int64_t page = -1, entry = 0; entry < std::ssize(list); ++entry) {
      if (entry % 8 == 0) page = -1;
      if (list[entry] < 0) continue;
      if (page < 0) page = list[entry] / page_size;
      slots.push_back(page * page_size + list[entry] % page_size);
    }
    return slots;
  }
};

}  // namespace

void add_held_out_sparse_faults(Catalogue& catalogue) {
  catalogue.add(cache_listing<IndexGroupsShareOnePage>(
      "index-groups-share-one-page",
      "each 8 entries of an index list take their page from the first real one among them, so those on "
      "other pages read their own slot of that page"));
}

}  // namespace attncheck::kernels
