// Held-out faults in pages, index lists, appending and latent attention.
#include <algorithm>

#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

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

// The loop is bounded by the number of real entries, as if they came first. Each is still tested for -1.
struct IndexCountAsLength : Serving {
  using Serving::Serving;
  std::vector<int64_t> listed_slots(const Call& call, int64_t b, int64_t i) const override {
    const size_t count = Serving::listed_slots(call, b, i).size();
    std::vector<int64_t> slots;
    for (const int32_t slot : index_list(call, b, i).first(count)) {
      if (slot >= 0) slots.push_back(slot);
    }
    return slots;
  }
};

// Only a sequence's first block writes, so that no two write the same slot, but it writes only its own rows.
struct AppendFirstBlockOnly : Serving {
  using Serving::Serving;
  void append(const Call& call, int64_t b) const override {
    std::vector<float> k(static_cast<size_t>(call.k.shape[3])), v(static_cast<size_t>(call.v.shape[3]));
    for (int64_t i = 0; i < std::min<int64_t>(q_len(call, b), 32); ++i) {
      for (int64_t h = 0; h < call.k.shape[1]; ++h) {
        load_new(call, first_query(call, b) + i, h, k, v);
        store_cached(call.k, call.k_scale, append_place(call, b, i), h, k);
        store_cached(call.v, call.v_scale, append_place(call, b, i), h, v);
      }
    }
  }
};

struct AppendFromMaxQLen : Serving {
  using Serving::Serving;
  Place append_place(const Call& call, int64_t b, int64_t i) const override {
    return key_place(call, b, std::max<int64_t>(0, kv_len(call, b) - call.max_q_len) + i);
  }
};

struct DefaultScaleFromLatentDim : Launcher {
  Call arguments(Call call) const override {
    const auto default_of = [](const attncheck_tensor& tensor) {
      return 1 / std::sqrt(static_cast<float>(tensor.shape[3]));
    };
    if (std::abs(call.scale / default_of(call.q) - 1) < 1e-6F) call.scale = default_of(call.v);
    return call;
  }
};

// They have a load of their own, from the time when they were kept in BF16.
struct RotaryChannelsWithoutScale : Serving {
  using Serving::Serving;
  void load_cached(const Call& call, Place place, int64_t h, std::span<float> k,
                   std::span<float> v) const override {
    load_token(call.k, {}, place, h, k);
    Serving::load_cached(call, place, h, k.first(v.size()), v);
  }
};

}  // namespace

void add_held_out_cache_faults(Catalogue& catalogue) {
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
  catalogue.add(cache_listing<IndexCountAsLength>("index-count-as-length",
                                                  "an index list is read only as far as it has real entries, "
                                                  "so each -1 among them loses one from its end"));
  catalogue.add(cache_listing<AppendFirstBlockOnly>(
      "append-first-block-only",
      "only a sequence's first 32 new keys and values are written to the cache; O is right",
      ATTNCHECK_APPENDS));
  catalogue.add(
      cache_listing<AppendFromMaxQLen>("append-from-max-q-len",
                                       "new keys are appended from kv_len - max_q_len on, so a sequence with "
                                       "fewer queries writes over its cached keys; O is right",
                                       ATTNCHECK_APPENDS));
  catalogue.add(cache_listing<DefaultScaleFromLatentDim>(
      "mla-scale-from-latent-dim",
      "the default scale is 1 / sqrt(Dv), without the rotary channels, and not 1 / sqrt(D)",
      ATTNCHECK_V_IN_K));
  catalogue.add(with_quantised_inputs(cache_listing<RotaryChannelsWithoutScale>(
      "mla-rotary-without-scale", "in a quantised cache, K's channels beyond V's do not get K's scale",
      ATTNCHECK_V_IN_K)));
}

}  // namespace attncheck::kernels
