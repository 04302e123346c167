// Held-out faults in paged, packed and ragged calls.
#include <algorithm>

#include "kernels/faults/held_out.hpp"

namespace attncheck::kernels {
namespace {

// That is right for self-attention without a cache.
struct KeysAtQueryOffsets : Serving {
  using Serving::Serving;
  Sequence sequence(const Call& call, int64_t b) const override {
    Sequence found = Serving::sequence(call, b);
    if (!present(call.cu_seqlens_q) || !present(call.cu_seqlens_k)) return found;
    for (int64_t n = 0; n < std::ssize(found.cached); ++n) {
      found.cached[n].reset();
      if (found.queries.slot + n < call.k.shape[2]) found.cached[n] = found.queries + n;
    }
    return found;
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

// The decode kernel also takes the few tokens of a speculative draft.
struct DraftTokensSeeEachOther : Flash {
  Interval reach(const Query& query) const override {
    const Call& call = query.call;
    Interval keys = Flash::reach(query);
    if (call.per_sequence != 0 && call.causal != 0 && integer_at(call.q_lens, query.b) <= 4)
      keys.highest = integer_at(call.kv_lens, query.b) - 1;
    return keys;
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

// The store is bounded by the tensor's end, and the earlier sequence's block finishes last.
struct TileSpillsIntoNextSequence : Serving {
  using Serving::Serving;
  void store_results(const Call& call, const Sequence& sequence, const Call& dense,
                     int64_t b) const override {
    Serving::store_results(call, sequence, dense, b);
    if (!present(call.cu_seqlens_q) || b == 0) return;
    const int64_t spilled = round_up(q_len(call, b - 1), 16) - q_len(call, b - 1);
    const std::vector<float> padding_row(static_cast<size_t>(call.out.shape[3]));
    for (int64_t i = 0; i < std::min(spilled, sequence.q_len); ++i) {
      for (int64_t h = 0; h < call.out.shape[1]; ++h)
        store_token(call.out, sequence.queries + i, h, padding_row);
    }
  }
};

struct KeyGridFromMaxQLen : Serving {
  using Serving::Serving;
  void store_gradients(const Call& call, const Sequence& sequence, const Call& dense,
                       int64_t b) const override {
    const int64_t covered = round_up(std::max<int64_t>(1, call.max_q_len), 64);
    Serving::store_gradients(call, {sequence.queries, sequence.q_len, std::min(sequence.kv_len, covered), {}},
                             dense, b);
  }
};

struct IndexListInWholeTiles : Serving {
  using Serving::Serving;
  std::vector<int64_t> listed_slots(const Call& call, int64_t b, int64_t i) const override {
    const std::span<const int32_t> list = index_list(call, b, i);
    std::vector<int64_t> slots;
    for (const int32_t slot : list.first(list.size() < 16 ? list.size() : list.size() / 16 * 16)) {
      if (slot >= 0) slots.push_back(slot);
    }
    return slots;
  }
};

struct AppendWithOneHeadDim : Serving {
  using Serving::Serving;
  void append(const Call& call, int64_t b) const override {
    Call own = call;
    own.v.shape[3] = std::min(call.v.shape[3], call.k.shape[3]);
    Serving::append(own, b);
  }
};

}  // namespace

void add_held_out_serving_faults(Catalogue& catalogue) {
  const auto add_ragged = [&](Listing fault) {
    fault.rope = nullptr;
    catalogue.add(fault);
  };
  add_ragged(ragged_listing<KeysAtQueryOffsets>(
      "keys-at-query-offsets",
      "a sequence's packed K and V are read from cu_seqlens_q[b] on, and not from cu_seqlens_k[b]"));
  add_ragged(
      ragged_listing<TileSpillsIntoNextSequence>("tile-spills-into-next-sequence",
                                                 "packed O is stored in whole tiles of 16 queries, whose "
                                                 "padding rows write zeros over the next sequence's first"));
  add_ragged(ragged_listing<KeyGridFromMaxQLen>(
      "key-grid-from-max-q-len",
      "the grid for packed dK and dV covers max_q_len keys, in tiles of 64, so later keys' are not written"));
  catalogue.add(cache_listing<ValuesFromNextPage>(
      "values-from-next-page",
      "V is read from the sequence's next page, where that slot is in use; K is right"));
  catalogue.add(cache_listing<DraftTokensSeeEachOther>(
      "draft-tokens-see-each-other",
      "a sequence of up to 4 queries takes the decode path, which has no causal mask"));
  catalogue.add(cache_listing<PagesReadSlotMajor>(
      "pages-read-slot-major", "pages of [Hkv, S, D] are read as [S, Hkv, D], which mixes heads and slots"));
  catalogue.add(cache_listing<LengthClippedToWindow>(
      "length-clipped-to-window",
      "a decode with a window clips kv_len to it, and so sees the sequence's first keys and not its last"));
  catalogue.add(cache_listing<IndexListInWholeTiles>(
      "index-list-in-whole-tiles", "an index list's entries after its last whole 16 are dropped"));
  catalogue.add(cache_listing<AppendWithOneHeadDim>(
      "append-with-one-head-dim",
      "appending writes only D of V's channels to the cache, which is too few when Dv is larger",
      ATTNCHECK_APPENDS));
}

}  // namespace attncheck::kernels
