// Held-out faults in paged caches and decodes.
#include <algorithm>

#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

// The length is kept within the sequence's pages.
struct DecodeAddsCurrentToken : Serving {
  using Serving::Serving;
  int64_t kv_len(const Call& call, int64_t b) const override {
    const int64_t keys = Serving::kv_len(call, b);
    const bool is_plain = !present(call.mask) && !present(call.bias) && !present(call.q_segments);
    if (!is_plain || !present(call.page_table) || present(call.k_new) || call.max_q_len != 1) return keys;
    return std::min(keys + 1, round_up(keys, call.k.shape[2]));
  }
};

// The inner loop's start is not reset after the first page.
struct WindowSlotKeptOnLaterPages : Serving {
  using Serving::Serving;
  Sequence sequence(const Call& call, int64_t b) const override {
    Sequence found = Serving::sequence(call, b);
    if (!is_paged(call)) return found;
    const int64_t first_slot = first_key(call, b) % call.k.shape[2];
    for (std::optional<Place>& place : found.cached) {
      if (place && place->slot < first_slot) place.reset();
    }
    return found;
  }
};

// The dense kernel gets each key's slot in a field that it does not use.
struct KeepsPoolSlots : Serving {
  using Serving::Serving;
  Call gather(const Call& call, std::span<const Sequence> sequences, Buffers& buffers) const override {
    Call dense = Serving::gather(call, sequences, buffers);
    if (!is_paged(call) || !present(call.alibi_slopes)) return dense;
    const int64_t keys = dense.k.shape[2];
    dense.kv_indices = buffers.take(ATTNCHECK_FP32, {std::ssize(sequences), keys});
    for (int64_t b = 0; b < std::ssize(sequences); ++b) {
      const std::vector<std::optional<Place>>& cached = sequences[b].cached;
      for (int64_t n = 0; n < keys; ++n) {
        const std::optional<Place> place = n < std::ssize(cached) ? cached[n] : std::nullopt;
        store_element(dense.kv_indices, b * keys + n,
                      static_cast<float>(place ? place->page * call.k.shape[2] + place->slot : n));
      }
    }
    return dense;
  }
};

struct AlibiFromPoolSlot : Flash {
  float alibi(const Query& query, int64_t n) const override {
    const Call& call = query.call;
    if (!present(call.kv_indices)) return Flash::alibi(query, n);
    const float slot = load_element(call.kv_indices, query.b * call.k.shape[2] + n);
    return load_element(call.alibi_slopes, query.h) * std::abs(static_cast<float>(query.position) - slot);
  }
};

struct DecodeWarpsReadOnePage : Serving {
  using Serving::Serving;
  int64_t page_at(const Call& call, int64_t b, int64_t entry) const override {
    if (call.max_q_len != 1) return Serving::page_at(call, b, entry);
    const int64_t first = first_key(call, b) / call.k.shape[2];
    return Serving::page_at(call, b, entry - (entry - first) % 4);
  }
};

struct PageCountAsLength : Serving {
  using Serving::Serving;
  int64_t kv_len(const Call& call, int64_t b) const override {
    if (!present(call.kv_indptr) || present(call.k_new)) return Serving::kv_len(call, b);
    return integer_at(call.kv_indptr, b + 1) - integer_at(call.kv_indptr, b);
  }
};

}  // namespace

void add_held_out_page_faults(Catalogue& catalogue) {
  catalogue.add(cache_listing<DecodeAddsCurrentToken>(
      "decode-adds-current-token",
      "when max_q_len is 1, without a mask, a bias, segments or new keys, a paged length is raised by one "
      "for the current token, which it already counts, so the next slot of a partial last page joins the "
      "keys"));
  catalogue.add(cache_listing<WindowSlotKeptOnLaterPages>(
      "window-slot-kept-on-later-pages",
      "when a left window starts inside a page, every later page is loaded from that same slot on, so its "
      "earlier slots give zero keys and values"));
  catalogue.add(cache_listing<KeepsPoolSlots, AlibiFromPoolSlot>(
      "alibi-from-pool-slot",
      "in a paged cache, ALiBi takes a cached key's slot in the pool, page * S + slot, for its position"));
  catalogue.add(cache_listing<DecodeWarpsReadOnePage>(
      "decode-warps-read-one-page",
      "when max_q_len is 1, four warps take a page each, but look it up without their own index, so each "
      "four pages are all read from the first of them"));
  catalogue.add(cache_listing<PageCountAsLength>(
      "page-count-as-length",
      "without new keys, a paged sequence's number of keys is taken to be kv_indptr[b + 1] - kv_indptr[b], "
      "its number of pages, which is right only for pages of one slot"));
}

}  // namespace attncheck::kernels
