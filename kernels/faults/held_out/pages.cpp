// Held-out faults in paged caches.
#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

struct PagesPerTileRoundedDown : Serving {
  using Serving::Serving;
  Place key_place(const Call& call, int64_t b, int64_t n) const override {
    const int64_t page_size = call.k.shape[2];
    if (!present(call.page_table) || page_size > 64) return Serving::key_place(call, b, n);
    const int64_t first_entry = n / 64 * (64 / page_size);
    return {page_at(call, b, first_entry + n % 64 / page_size), n % 64 % page_size};
  }
};

struct PageCountRoundedDown : Serving {
  using Serving::Serving;
  Sequence sequence(const Call& call, int64_t b) const override {
    Sequence found = Serving::sequence(call, b);
    if (!present(call.page_table)) return found;
    const int64_t cached = std::ssize(found.cached);
    for (int64_t n = cached - cached % call.k.shape[2]; n < cached; ++n) found.cached[n].reset();
    return found;
  }
};

// The first paged kernels kept V so, and the number of elements is the same.
struct ValuePagesReadChannelMajor : ServingLauncher {
  using ServingLauncher::ServingLauncher;
  Call arguments(Call call) const override {
    if (!is_paged(call) || call.v.stride[3] != 1 || call.v.stride[2] != call.v.shape[3]) return call;
    call.v.stride[2] = 1;
    call.v.stride[3] = call.v.shape[2];
    return call;
  }
};

}  // namespace

void add_held_out_page_faults(Catalogue& catalogue) {
  catalogue.add(cache_listing<PagesPerTileRoundedDown>(
      "pages-per-tile-rounded-down",
      "with pages of fewer than 64 slots, each tile of 64 keys starts at slot 0 of the page 64 / S "
      "entries after the last tile's, rounded down, so unless S divides 64 the later tiles read cached "
      "keys and values from too early in the sequence"));
  catalogue.add(cache_listing<PageCountRoundedDown>(
      "page-count-rounded-down",
      "the number of a table's pages to load is a sequence's cached keys over S, rounded down, so the "
      "keys and values on a partial last page are zeros, which still join the softmax"));
  catalogue.add(cache_listing<ValuePagesReadChannelMajor>(
      "v-pages-read-channel-major",
      "when a head's values on a page are a dense [S, Dv], they are read as [Dv, S], which mixes their "
      "slots and channels; LSE is right"));
}

}  // namespace attncheck::kernels
