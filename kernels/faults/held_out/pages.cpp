// Held-out faults in paged caches.
#include <algorithm>
#include <map>
#include <optional>

#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

struct ValueOffsetInJointPoolLost : ServingLauncher {
  using ServingLauncher::ServingLauncher;
  Call arguments(Call call) const override {
    if (!is_paged(call) || call.k.shape[3] != call.v.shape[3] ||
        !std::ranges::equal(call.k.stride, call.v.stride))
      return call;
    const uintptr_t apart =
        reinterpret_cast<uintptr_t>(call.v.data) - reinterpret_cast<uintptr_t>(call.k.data);
    if (apart < static_cast<uintptr_t>(call.k.stride[0] * element_bytes(call.k.dtype)))
      call.v.data = call.k.data;
    return call;
  }
};

// The kernel runs over the whole pool and masks by the owner, as FlexAttention's paged form does.
struct SharedPageHasOneOwner : Serving {
  using Serving::Serving;
  Call gather(const Call& call, std::span<const Sequence> sequences, Buffers& buffers) const override {
    Call dense = Serving::gather(call, sequences, buffers);
    if (!present(call.page_table) || present(call.mask)) return dense;
    const int64_t batch = std::ssize(sequences), keys = dense.k.shape[2];
    std::map<int64_t, int64_t> owners;
    for (int64_t b = 0; b < batch; ++b) {
      for (const std::optional<Place>& place : sequences[b].cached) {
        if (place) owners[place->page] = b;
      }
    }
    dense.mask = buffers.take(ATTNCHECK_UINT8, {batch, 1, 1, keys});
    uint8_t* visible = static_cast<uint8_t*>(dense.mask.data);
    std::fill_n(visible, batch * keys, 1);
    for (int64_t b = 0; b < batch; ++b) {
      for (int64_t n = 0; n < std::ssize(sequences[b].cached); ++n) {
        if (const std::optional<Place>& place = sequences[b].cached[n])
          visible[b * keys + n] = owners[place->page] == b;
      }
    }
    return dense;
  }
};

// The loop runs from the newest key to the oldest, and starts without last_page_len.
struct KeysCountedBackFromPageEnd : Serving {
  using Serving::Serving;
  Place key_place(const Call& call, int64_t b, int64_t n) const override {
    if (!present(call.page_table) || present(call.k_new)) return Serving::key_place(call, b, n);
    const int64_t keys = kv_len(call, b);
    return Serving::key_place(call, b, round_up(keys, call.k.shape[2]) - (keys - n));
  }
};

}  // namespace

void add_held_out_page_faults(Catalogue& catalogue) {
  catalogue.add(cache_listing<ValueOffsetInJointPoolLost>(
      "v-offset-in-joint-pool-lost",
      "when K and V of one head dim alternate in one pool, V's pointer lacks its offset in the page, so the "
      "cached keys are read as the values; LSE is right"));
  catalogue.add(cache_listing<SharedPageHasOneOwner>(
      "shared-page-has-one-owner",
      "without a mask, the table is inverted into one owner for each page, so the keys on a page that "
      "several sequences read are hidden from all but the last of them"));
  catalogue.add(cache_listing<KeysCountedBackFromPageEnd>(
      "keys-counted-back-from-page-end",
      "without new keys, a paged sequence's keys are counted back from the end of its last page, as if the "
      "first page were the partial one, so it loses as many first keys as that page has unused slots, and "
      "reads those slots as its last keys"));
}

}  // namespace attncheck::kernels
