// Where a paged sequence's keys start and end: lengths, page tails and windows.
#include <algorithm>
#include <vector>

#include "kernels/faults/faults.hpp"

namespace attncheck::kernels {
namespace {

// The last page's length is kv_len % S, which is 0 when that page is full.
struct FullLastPageDropped : Serving {
  using Serving::Serving;
  int64_t kv_len(const Call& call, int64_t b) const override {
    const int64_t keys = Serving::kv_len(call, b), size = call.k.shape[2];
    return is_paged(call) && keys > 0 && keys % size == 0 ? keys - size : keys;
  }
};

// Only the causal mask hides the tail.
struct TailSeenUnlessCausal : Serving {
  using Serving::Serving;
  int64_t kv_len(const Call& call, int64_t b) const override {
    const bool unmasked = is_paged(call) && call.causal == 0 && !present(call.k_new);
    return round_up(Serving::kv_len(call, b), unmasked ? call.k.shape[2] : 1);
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
  int64_t loaded(const Call& call, int64_t keys) const override { return round_up(keys, call.k.shape[2]); }
};

struct PrefetchesNextPage : LoadsPastTheEnd {
  using LoadsPastTheEnd::LoadsPastTheEnd;
  int64_t loaded(const Call& call, int64_t keys) const override {
    const int64_t size = call.k.shape[2];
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
    return round_up(Serving::first_key(call, b), is_paged(call) ? call.k.shape[2] : 1);
  }
};

// That is right for decoding, where the last query is the first.
struct PagesOfLastWindowOnly : Serving {
  using Serving::Serving;
  int64_t first_key(const Call& call, int64_t b) const override {
    if (!is_paged(call) || call.window_left < 0) return Serving::first_key(call, b);
    const int64_t first_position = call.per_sequence != 0 ? kv_len(call, b) - q_len(call, b) : call.q_offset;
    const int64_t first = std::max<int64_t>(0, first_position + q_len(call, b) - 1 - call.window_left);
    return std::max(Serving::first_key(call, b), first / call.k.shape[2] * call.k.shape[2]);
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

struct PageCountAsLength : Serving {
  using Serving::Serving;
  int64_t kv_len(const Call& call, int64_t b) const override {
    if (!present(call.kv_indptr) || present(call.k_new)) return Serving::kv_len(call, b);
    return integer_at(call.kv_indptr, b + 1) - integer_at(call.kv_indptr, b);
  }
};

// The dense kernel gets no pages, so it learns of them from two fields that it does not use.
struct KeepsPageSize : Serving {
  using Serving::Serving;
  Call gather(const Call& call, std::span<const Sequence> sequences, Buffers& buffers) const override {
    Call dense = Serving::gather(call, sequences, buffers);
    dense.page_table = call.page_table;
    if (present(call.page_table)) dense.block_kv = static_cast<int32_t>(call.k.shape[2]);
    return dense;
  }
};

struct AlibiFromFirstKeptPage : Flash {
  float alibi(const Query& query, int64_t n) const override {
    const Call& call = query.call;
    if (!present(call.page_table) || call.window_left < 0) return Flash::alibi(query, n);
    const int64_t first_key = std::max<int64_t>(0, query.position - query.i - call.window_left);
    return Flash::alibi(query, n - first_key / call.block_kv * call.block_kv);
  }
};

// What the faults in reading a table share.
struct TableReader : Serving {
  using Serving::Serving;

  static bool uses_table(const Call& call) { return present(call.page_table) && !present(call.key_indices); }
  static bool in_pool(const Call& call, int64_t page) { return 0 <= page && page < call.k.shape[0]; }

  int64_t cached_keys(const Call& call, int64_t b) const {
    return std::max<int64_t>(0, kv_len(call, b) - (present(call.k_new) ? q_len(call, b) : 0));
  }
  int64_t page_count(const Call& call, int64_t b) const {
    return ceil_div(cached_keys(call, b), call.k.shape[2]);
  }
  std::vector<int64_t> table_row(const Call& call, int64_t b) const {
    std::vector<int64_t> row;
    row.reserve(static_cast<size_t>(call.page_table.shape[1]));
    for (int64_t entry = 0; entry < call.page_table.shape[1]; ++entry) row.push_back(page_at(call, b, entry));
    return row;
  }
  // The full first pages that all of several sequences share. A left window rules out their own pass.
  int64_t common_pages(const Call& call) const {
    if (!uses_table(call) || sequence_count(call) < 2 || call.window_left >= 0) return 0;
    for (int64_t entry = 0;; ++entry) {
      for (int64_t b = 0; b < sequence_count(call); ++b) {
        if (entry >= cached_keys(call, b) / call.k.shape[2] ||
            page_at(call, b, entry) != page_at(call, 0, entry))
          return entry;
      }
    }
  }
};

// pages * S + arange(S) is broadcast with its axes exchanged before it is flattened.
struct SlotListTransposed : TableReader {
  using TableReader::TableReader;
  Sequence sequence(const Call& call, int64_t b) const override {
    Sequence found = Serving::sequence(call, b);
    if (!uses_table(call)) return found;
    const int64_t pages = page_count(call, b);
    for (int64_t n = 0; n < std::ssize(found.cached); ++n) {
      const Place place{page_at(call, b, n % pages), n / pages};
      if (found.cached[n] && in_pool(call, place.page)) found.cached[n] = place;
    }
    return found;
  }
};

}  // namespace

void add_page_range_faults(Catalogue& catalogue) {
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
  catalogue.add(cache_listing<LengthClippedToWindow>(
      "length-clipped-to-window",
      "a decode with a window clips kv_len to it, and so sees the sequence's first keys and not its last"));
  catalogue.add(
      cache_listing<LastPageLengthOnWholeTile>("last-page-length-on-whole-tile",
                                               "the last page's length limits every page in the last tile of "
                                               "64 keys, so their later slots load as zero keys and values"));
  catalogue.add(cache_listing<DecodePositionIsLength>(
      "decode-position-is-length",
      "a sequence's lone query stands at kv_len and not kv_len - 1, so a left window loses its first key and "
      "ALiBi's distances are one too long"));
  catalogue.add(cache_listing<DecodeAddsCurrentToken>(
      "decode-adds-current-token",
      "when max_q_len is 1, without a mask, a bias, segments or new keys, a paged length is raised by one "
      "for the current token, which it already counts, so the next slot of a partial last page joins the "
      "keys"));
  catalogue.add(cache_listing<WindowSlotKeptOnLaterPages>(
      "window-slot-kept-on-later-pages",
      "when a left window starts inside a page, every later page is loaded from that same slot on, so its "
      "earlier slots give zero keys and values"));
  catalogue.add(cache_listing<PageCountAsLength>(
      "page-count-as-length",
      "without new keys, a paged sequence's number of keys is taken to be kv_indptr[b + 1] - kv_indptr[b], "
      "its number of pages, which is right only for pages of one slot"));
  catalogue.add(cache_listing<AlibiFromFirstKeptPage, KeepsPageSize>(
      "alibi-from-first-kept-page",
      "with a page table, the whole pages before the left window of a sequence's first query are "
      "dropped, and ALiBi counts the keys from the first page that is kept but the queries from 0, so "
      "every key stands as many slots too early for it; the masks are right"));
  catalogue.add(cache_listing<SlotListTransposed>(
      "slot-list-transposed",
      "a sequence's M pages in the table are expanded to slots as [S, M] and not [M, S], so cached key and "
      "value n come from slot n / M of its page n mod M, which reorders them and can take in the last "
      "page's unused slots"));
}

}  // namespace attncheck::kernels
