// Page tables and pools.
#include <algorithm>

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

// The last page's length is kv_len % S, which is 0 when that page is full.
struct FullLastPageDropped : Serving {
  using Serving::Serving;
  int64_t kv_len(const Call& call, int64_t b) const override {
    const int64_t keys = Serving::kv_len(call, b), size = page_size_of(call);
    return is_paged(call) && keys > 0 && keys % size == 0 ? keys - size : keys;
  }
};

// Only the causal mask hides the tail.
struct TailSeenUnlessCausal : Serving {
  using Serving::Serving;
  int64_t kv_len(const Call& call, int64_t b) const override {
    const bool unmasked = is_paged(call) && call.causal == 0 && !present(call.k_new);
    return round_up(Serving::kv_len(call, b), unmasked ? page_size_of(call) : 1);
  }
};

// A tensor core multiplies the whole tile of V, hidden keys too.
struct MultipliesHiddenKeys : Flash {
  void accumulate(const Query& query, const KvHead& head, KeyTile tile, std::span<const float> scores,
                  Running& running) const override {
    Flash::accumulate(query, head, tile, scores, running);
    for (int64_t n = tile.first; n < tile.end; ++n) {
      if (scores[n - tile.first] == kMinusInfinity) add_scaled(running.out, 0, head.v[n]);
    }
  }
};

// Loads keys past the end of a paged sequence, and leaves it to the mask to hide them.
struct LoadsPastTheEnd : Serving {
  using Serving::Serving;
  virtual int64_t loaded(const Call& call, int64_t keys) const = 0;

  Sequence sequence(const Call& call, int64_t b) const override {
    Sequence found = Serving::sequence(call, b);
    if (!is_paged(call)) return found;
    const int64_t keys = std::ssize(found.cached);
    for (int64_t n = keys; n < loaded(call, keys); ++n) found.cached.emplace_back(key_place(call, b, n));
    return found;
  }
};

struct LoadsWholePages : LoadsPastTheEnd {
  using LoadsPastTheEnd::LoadsPastTheEnd;
  int64_t loaded(const Call& call, int64_t keys) const override { return round_up(keys, page_size_of(call)); }
};

struct PrefetchesNextPage : LoadsPastTheEnd {
  using LoadsPastTheEnd::LoadsPastTheEnd;
  int64_t loaded(const Call& call, int64_t keys) const override {
    const int64_t size = page_size_of(call);
    return std::min(ceil_div(keys, size) + 1, call.page_table.shape[1]) * size;
  }
};

struct LoadsFromTileBeforeWindow : Serving {
  using Serving::Serving;
  int64_t first_key(const Call& call, int64_t b) const override {
    const int64_t first = Serving::first_key(call, b);
    return is_paged(call) ? first / 64 * 64 : first;
  }
};

struct WindowFromNextPage : Serving {
  using Serving::Serving;
  int64_t first_key(const Call& call, int64_t b) const override {
    return round_up(Serving::first_key(call, b), is_paged(call) ? page_size_of(call) : 1);
  }
};

// That is right for decoding, where the last query is the first.
struct PagesOfLastWindowOnly : Serving {
  using Serving::Serving;
  int64_t first_key(const Call& call, int64_t b) const override {
    if (!is_paged(call) || call.window_left < 0) return Serving::first_key(call, b);
    const int64_t first_position = call.per_sequence != 0 ? kv_len(call, b) - q_len(call, b) : call.q_offset;
    const int64_t first = std::max<int64_t>(0, first_position + q_len(call, b) - 1 - call.window_left);
    return std::max(Serving::first_key(call, b), first / page_size_of(call) * page_size_of(call));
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

// That suits a rolling cache, which this is not.
struct LengthClippedToWindow : Serving {
  using Serving::Serving;
  int64_t kv_len(const Call& call, int64_t b) const override {
    const int64_t keys = Serving::kv_len(call, b);
    const bool is_decode = call.per_sequence != 0 && q_len(call, b) == 1 && !present(call.k_new);
    return is_decode && call.window_left >= 0 && call.window_left < keys ? call.window_left + 1 : keys;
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

// The loads of the last tile test slot < last_page_len, whichever page they are on.
struct LastPageLengthOnWholeTile : Serving {
  using Serving::Serving;
  Sequence sequence(const Call& call, int64_t b) const override {
    Sequence found = Serving::sequence(call, b);
    if (!is_paged(call) || found.cached.empty()) return found;
    const int64_t last = std::ssize(found.cached) - 1, page_size = call.k.shape[2];
    for (int64_t n = last / 64 * 64; n < last; ++n) {
      if (n % page_size > last % page_size) found.cached[n].reset();
    }
    return found;
  }
};

// kv_lens still hides the key that the causal mask then lets through.
struct DecodePositionIsLength : Flash {
  int64_t sequence_offset(const Call& call, int64_t b) const override {
    const bool is_decode = call.per_sequence != 0 && integer_at(call.q_lens, b) == 1;
    return Flash::sequence_offset(call, b) + (is_decode ? 1 : 0);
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
  catalogue.add(cache_listing<FullLastPageDropped>(
      "full-last-page-dropped", "the last page's length is a remainder, so a full one counts as empty"));
  catalogue.add(cache_listing<TailSeenUnlessCausal>(
      "page-tail-seen-unless-causal",
      "without a causal mask, the unused slots of the last page are attended to"));
  catalogue.add(cache_listing<LoadsWholePages, MultipliesHiddenKeys>(
      "page-tail-nan-leaks",
      "the unused slots of the last page get a weight of 0, which does not stop a NaN"));
  catalogue.add(cache_listing<PrefetchesNextPage>(
      "unused-entry-read", "the page after a sequence's last is loaded, whatever the table holds there"));
  catalogue.add(cache_listing<LoadsFromTileBeforeWindow, MultipliesHiddenKeys>(
      "freed-page-nan-leaks",
      "freed pages in the window's first tile get a weight of 0, which does not stop a NaN"));
  catalogue.add(cache_listing<WindowFromNextPage>(
      "window-from-next-page", "the page on which a window starts is not loaded, unless it starts the page"));
  catalogue.add(cache_listing<PagesOfLastWindowOnly>("pages-of-last-window-only",
                                                     "only the pages in the last query's window are loaded"));
  catalogue.add(cache_listing<SharedPrefixByFirstPage>(
      "shared-prefix-by-first-page",
      "sequences that share their first page are taken to share all full ones"));
  catalogue.add(cache_listing<ValuesFromNextPage>(
      "values-from-next-page",
      "V is read from the sequence's next page, where that slot is in use; K is right"));
  catalogue.add(cache_listing<PagesReadSlotMajor>(
      "pages-read-slot-major", "pages of [Hkv, S, D] are read as [S, Hkv, D], which mixes heads and slots"));
  catalogue.add(cache_listing<LengthClippedToWindow>(
      "length-clipped-to-window",
      "a decode with a window clips kv_len to it, and so sees the sequence's first keys and not its last"));
  catalogue.add(cache_listing<TileOffsetInPageLost>(
      "tile-offset-in-page-lost",
      "in a page of more than 64 slots, every tile of 64 keys is read from the page's start"));
  catalogue.add(cache_listing<TableRowOfCompactedBatch>(
      "table-row-of-compacted-batch",
      "the table's row is counted over the sequences that have queries, so those after an idle one read an "
      "earlier sequence's pages"));
  catalogue.add(
      cache_listing<LastPageLengthOnWholeTile>("last-page-length-on-whole-tile",
                                               "the last page's length limits every page in the last tile of "
                                               "64 keys, so their later slots load as zero keys and values"));
  catalogue.add(cache_listing<DecodePositionIsLength>(
      "decode-position-is-length",
      "a sequence's lone query stands at kv_len and not kv_len - 1, so a left window loses its first key and "
      "ALiBi's distances are one too long"));
}

}  // namespace attncheck::kernels
