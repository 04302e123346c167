// Held-out faults in index lists.
#include <vector>

#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

struct IndexListsReadColumnMajor : Serving {
  using Serving::Serving;
  std::vector<int64_t> listed_slots(const Call& call, int64_t b, int64_t i) const override {
    const attncheck_tensor& lists = call.key_indices;
    const Place query = first_query(call, b) + i;
    const int64_t token = query.page * call.q.shape[2] + query.slot;
    std::vector<int64_t> slots;
    for (int64_t entry = 0; entry < lists.shape[1]; ++entry) {
      if (const int32_t slot = integer_at(lists, entry * lists.shape[0] + token); slot >= 0)
        slots.push_back(slot);
    }
    return slots;
  }
};

}  // namespace

void add_held_out_sparse_faults(Catalogue& catalogue) {
  catalogue.add(cache_listing<IndexListsReadColumnMajor>(
      "index-lists-read-column-major",
      "the index lists of [T, k] are read as [k, T], so with several queries and several entries each query "
      "gets entries of the others' lists"));
}

}  // namespace attncheck::kernels
