// Page tables and pools.
#include <algorithm>
#include <map>
#include <optional>

#include "kernels/faults/faults.hpp"

namespace attncheck::kernels {
namespace {

int64_t page_size_of(const Call& call) { return call.k.shape[2]; }

template <class Id>
struct PageIdsAs : Serving {
  using Serving::Serving;
  int64_t page_at(const Call& call, int64_t b, int64_t entry) const override {
    return static_cast<Id>(Serving::page_at(call, b, entry));
  }
};

// Its faults are in the code for pages, so other calls take the right steps.
struct PoolAddressing : Serving {
  using Serving::Serving;
  virtual int64_t pool_offset(const attncheck_tensor& pool, Place place, int64_t h) const = 0;

  void load_cached(const Call& call, Place place, int64_t h, std::span<float> k,
                   std::span<float> v) const override {
    if (!is_paged(call)) return Serving::load_cached(call, place, h, k, v);
    for (const auto& [pool, row] : {std::pair{call.k, k}, std::pair{call.v, v}}) {
      const int64_t start = pool_offset(pool, place, h);
      for (int64_t c = 0; c < std::ssize(row); ++c) row[c] = load_element(pool, start + c * pool.stride[3]);
    }
  }
};

template <class Offset>
struct PageOffsetAs : PoolAddressing {
  using PoolAddressing::PoolAddressing;
  int64_t pool_offset(const attncheck_tensor& pool, Place place, int64_t h) const override {
    return static_cast<Offset>(place.page * pool.stride[0]) + offset(pool, {0, place.slot}, h);
  }
};

struct PagesTakenAsAdjacent : PoolAddressing {
  using PoolAddressing::PoolAddressing;
  int64_t pool_offset(const attncheck_tensor& pool, Place place, int64_t h) const override {
    return place.page * pool.shape[1] * pool.shape[2] * pool.shape[3] + offset(pool, {0, place.slot}, h);
  }
};

struct TableReadOnce : Serving {
  using Serving::Serving;
  int64_t page_at(const Call& call, int64_t b, int64_t entry) const override {
    return Serving::page_at(call, b, 0) + entry;
  }
};

struct TableWidthFromMaximum : Serving {
  using Serving::Serving;
  int64_t page_at(const Call& call, int64_t b, int64_t entry) const override {
    return integer_at(call.page_table, b * ceil_div(call.max_kv_len, page_size_of(call)) + entry);
  }
};

// Each lane of a warp holds one entry, and the warp never loads the next 32.
struct TableHeldByOneWarp : Serving {
  using Serving::Serving;
  int64_t page_at(const Call& call, int64_t b, int64_t entry) const override {
    return Serving::page_at(call, b, entry % 32);
  }
};

struct SlotByBitMask : Serving {
  using Serving::Serving;
  Place key_place(const Call& call, int64_t b, int64_t n) const override {
    const Place place = Serving::key_place(call, b, n);
    return is_paged(call) ? Place{place.page, n & (page_size_of(call) - 1)} : place;
  }
};

struct OnePageForEachTile : Serving {
  using Serving::Serving;
  Place key_place(const Call& call, int64_t b, int64_t n) const override {
    const Place place = Serving::key_place(call, b, n);
    return is_paged(call) ? Place{Serving::key_place(call, b, n / 16 * 16).page, place.slot} : place;
  }
};

struct PageZeroTakenAsUnmapped : Serving {
  using Serving::Serving;
  void load_cached(const Call& call, Place place, int64_t h, std::span<float> k,
                   std::span<float> v) const override {
    if (!is_paged(call) || place.page > 0) Serving::load_cached(call, place, h, k, v);
  }
};

// A sequence that starts on the same page as the one before is taken to share all the full pages of both.
struct SharedPrefixByFirstPage : Serving {
  using Serving::Serving;
  int64_t page_at(const Call& call, int64_t b, int64_t entry) const override {
    const bool shares = b > 0 &&
                        entry < std::min(kv_len(call, b - 1), kv_len(call, b)) / page_size_of(call) &&
                        Serving::page_at(call, b - 1, 0) == Serving::page_at(call, b, 0);
    return Serving::page_at(call, shares ? b - 1 : b, entry);
  }
};

// V's loads run one step behind K's, and take the page id that K's have just replaced.
struct ValuesFromNextPage : Serving {
  using Serving::Serving;
  void load_keys(const Call& call, const Sequence& sequence, const Call& dense, int64_t b) const override {
    Serving::load_keys(call, sequence, dense, b);
    if (!present(call.page_table)) return;
    std::vector<float> v(static_cast<size_t>(call.v.shape[3]));
    for (int64_t n = 0; n + call.k.shape[2] < std::ssize(sequence.cached); ++n) {
      const std::optional<Place>& next = sequence.cached[n + call.k.shape[2]];
      for (int64_t h = 0; next && h < call.k.shape[1]; ++h) {
        load_token(call.v, call.v_scale, *next, h, v);
        store_token(dense.v, {b, n}, h, v);
      }
    }
  }
};

struct PagesReadSlotMajor : ServingLauncher {
  using ServingLauncher::ServingLauncher;
  Call arguments(Call call) const override {
    for (attncheck_tensor* pool : {&call.k, &call.v}) {
      if (!is_paged(call) || pool->stride[1] != pool->shape[2] * pool->stride[2]) continue;
      pool->stride[1] = pool->stride[2];
      pool->stride[2] *= pool->shape[1];
    }
    return call;
  }
};

// It was written for pages that fit in a tile.
struct TileOffsetInPageLost : Serving {
  using Serving::Serving;
  Place key_place(const Call& call, int64_t b, int64_t n) const override {
    const Place place = Serving::key_place(call, b, n);
    return is_paged(call) ? Place{place.page, place.slot % 64} : place;
  }
};

// The schedule lists only the sequences that have queries, and a place in that list indexes the table.
struct TableRowOfCompactedBatch : Serving {
  using Serving::Serving;
  Sequence sequence(const Call& call, int64_t b) const override {
    Sequence found = Serving::sequence(call, b);
    if (!is_paged(call)) return found;
    int64_t row = 0;
    for (int64_t before = 0; before < b; ++before) row += q_len(call, before) > 0 ? 1 : 0;
    const size_t keys = found.cached.size();
    found.cached = Serving::sequence(call, row).cached;
    found.cached.resize(keys);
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

void add_page_faults(Catalogue& catalogue) {
  catalogue.add(
      cache_listing<PageIdsAs<uint16_t>>("page-id-16-bit", "only the low 16 bits of a page id are used"));
  catalogue.add(
      cache_listing<PageIdsAs<int16_t>>("page-id-signed-16-bit", "page ids from 32,768 on turn negative"));
  catalogue.add(cache_listing<PageOffsetAs<int32_t>>(
      "page-offset-32-bit", "page id times stride is a signed 32-bit integer, and wraps at 2^31 elements"));
  catalogue.add(cache_listing<PageOffsetAs<uint32_t>>(
      "page-offset-unsigned-32-bit",
      "page id times stride is an unsigned 32-bit integer, and wraps at 2^32 elements"));
  catalogue.add(cache_listing<PagesTakenAsAdjacent>(
      "page-stride-from-shape",
      "pages are taken to be adjacent, which they are not when K and V share a pool"));
  catalogue.add(cache_listing<TableReadOnce>("pages-taken-as-consecutive",
                                             "a sequence's pages are taken to follow its first one"));
  catalogue.add(cache_listing<TableWidthFromMaximum>(
      "table-width-from-maximum", "the table's rows are taken to be as wide as max_kv_len needs"));
  catalogue.add(cache_listing<TableHeldByOneWarp>(
      "table-of-32-entries", "from a sequence's 33rd page on, its first pages are read again"));
  catalogue.add(cache_listing<SlotByBitMask>(
      "slot-by-bit-mask",
      "the slot comes from a bit mask, which is wrong unless the page size is a power of two"));
  catalogue.add(cache_listing<OnePageForEachTile>(
      "one-page-for-each-tile", "the page is looked up once for 16 keys, though it may end among them"));
  catalogue.add(cache_listing<PageZeroTakenAsUnmapped>("page-zero-unmapped",
                                                       "page 0 is taken for no page, and reads as zeros"));
  catalogue.add(cache_listing<SharedPrefixByFirstPage>(
      "shared-prefix-by-first-page",
      "sequences that share their first page are taken to share all full ones"));
  catalogue.add(cache_listing<ValuesFromNextPage>(
      "values-from-next-page",
      "V is read from the sequence's next page, where that slot is in use; K is right"));
  catalogue.add(cache_listing<PagesReadSlotMajor>(
      "pages-read-slot-major", "pages of [Hkv, S, D] are read as [S, Hkv, D], which mixes heads and slots"));
  catalogue.add(cache_listing<TileOffsetInPageLost>(
      "tile-offset-in-page-lost",
      "in a page of more than 64 slots, every tile of 64 keys is read from the page's start"));
  catalogue.add(cache_listing<TableRowOfCompactedBatch>(
      "table-row-of-compacted-batch",
      "the table's row is counted over the sequences that have queries, so those after an idle one read an "
      "earlier sequence's pages"));
  catalogue.add(cache_listing<KeepsPoolSlots, AlibiFromPoolSlot>(
      "alibi-from-pool-slot",
      "in a paged cache, ALiBi takes a cached key's slot in the pool, page * S + slot, for its position"));
  catalogue.add(cache_listing<DecodeWarpsReadOnePage>(
      "decode-warps-read-one-page",
      "when max_q_len is 1, four warps take a page each, but look it up without their own index, so each "
      "four pages are all read from the first of them"));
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
