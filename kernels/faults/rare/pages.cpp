// Held-out faults in paged caches.
#include <algorithm>

#include "kernels/faults/rare/rare.hpp"

namespace attncheck::kernels {
namespace {

// Adding the two quotients is right only while the loop starts on a page.
struct PageCarryLostAfterWindowStart : Serving {
  using Serving::Serving;
  Place key_place(const Call& call, int64_t b, int64_t n) const override {
    if (!present(call.page_table)) return Serving::key_place(call, b, n);
    const int64_t page_size = call.k.shape[2], first = first_key(call, b);
    return {page_at(call, b, first / page_size + (n - first) / page_size), n % page_size};
  }
};

// The loader dates from when no page was larger than a warp.
struct OneLaneForEachSlot : Serving {
  using Serving::Serving;
  Sequence sequence(const Call& call, int64_t b) const override {
    Sequence found = Serving::sequence(call, b);
    if (!present(call.page_table)) return found;
    for (std::optional<Place>& place : found.cached) {
      if (place && place->slot >= 32) place.reset();
    }
    return found;
  }
};

// The wrapper trims the table to the columns that the batch needs, and the kernel clamps its index.
struct TableTrimmedToWholePages : Serving {
  using Serving::Serving;
  int64_t page_at(const Call& call, int64_t b, int64_t entry) const override {
    const int64_t columns = std::max<int64_t>(1, call.max_kv_len / call.k.shape[2]);
    return Serving::page_at(call, b, std::min(entry, columns - 1));
  }
  // The entry of a page before the window need not be in the pool.
  void load_cached(const Call& call, Place place, int64_t h, std::span<float> k,
                   std::span<float> v) const override {
    if (0 <= place.page && place.page < call.k.shape[0]) Serving::load_cached(call, place, h, k, v);
  }
};

}  // namespace

void add_rare_page_faults(Catalogue& catalogue) {
  catalogue.add(cache_listing<PageCarryLostAfterWindowStart>(
      "page-carry-lost-after-window-start",
      "with a table, the loop over the keys starts at the first key f of the first query's left window, "
      "and takes key n's entry as f / S + (n - f) / S, so the cached keys and values in the first f mod "
      "S slots of each later page come from the page before"));
  catalogue.add(cache_listing<OneLaneForEachSlot>(
      "one-lane-for-each-slot",
      "a table's page is loaded by 32 lanes, one for each slot and without a loop, so in larger pages "
      "the cached keys and values from slot 32 on are zeros, which still join the softmax"));
  catalogue.add(cache_listing<TableTrimmedToWholePages>(
      "table-trimmed-to-whole-pages",
      "the page table is trimmed to max_kv_len / S columns, rounded down but at least 1, and the column "
      "is clamped, so a sequence that reaches into one more page reads those cached keys and values "
      "from the same slots of the page in the column before, or as zeros if that entry is outside the "
      "pool"));
}

}  // namespace attncheck::kernels
