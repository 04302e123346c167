// Held-out faults in ragged and packed batches.
#include <algorithm>

#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

// The lengths are shifted by one, but never summed.
struct KeyOffsetsNotCumulative : Serving {
  using Serving::Serving;
  Place key_place(const Call& call, int64_t b, int64_t n) const override {
    if (!present(call.cu_seqlens_k) || b == 0) return Serving::key_place(call, b, n);
    return {0, kv_len(call, b - 1) + n};
  }
};

// A model's mask over its whole context is indexed in that way.
struct MaskRowByPosition : Flash {
  bool mask_allows(const Query& query, int64_t n) const override {
    const Call& call = query.call;
    if (call.per_sequence == 0 || present(call.kv_positions)) return Flash::mask_allows(query, n);
    return Flash::mask_allows(
        {call, query.b, query.h, std::clamp<int64_t>(query.position, 0, call.mask.shape[2] - 1)}, n);
  }
};

// The grid covers all tokens, as if each sequence were padded to whole blocks.
struct QueryBlockSpansSequences : Serving {
  using Serving::Serving;
  std::vector<Sequence> plan(const Call& call) const override {
    std::vector<Sequence> sequences = Serving::plan(call);
    const bool is_plain = !present(call.mask) && !present(call.bias) && !present(call.q_segments);
    if (!is_plain || !present(call.cu_seqlens_q) || has_dense_keys(call) || present(call.k_new) ||
        present(call.key_indices))
      return sequences;
    for (int64_t b = 0, owner = 0; b < sequence_count(call); ++b) {
      const int64_t first = first_query(call, b).slot,
                    strays = std::min(q_len(call, b), round_up(first, 16) - first);
      if (strays > 0)
        sequences.push_back({{0, first}, strays, sequences[owner].kv_len, sequences[owner].cached});
      if (strays < q_len(call, b)) owner = b;
    }
    return sequences;
  }
};

struct ResultsLeftInSortedOrder : Serving {
  using Serving::Serving;
  void store_results(const Call& call, const Sequence& sequence, const Call& dense,
                     int64_t b) const override {
    if (!present(call.cu_seqlens_q)) return Serving::store_results(call, sequence, dense, b);
    int64_t first = 0;
    for (int64_t other = 0; other < sequence_count(call); ++other) {
      const int64_t length = q_len(call, other);
      if (length > sequence.q_len || (length == sequence.q_len && other < b)) first += length;
    }
    Serving::store_results(call, {{0, first}, sequence.q_len, sequence.kv_len, {}}, dense, b);
  }
};

}  // namespace

void add_held_out_packed_faults(Catalogue& catalogue) {
  const auto add = [&](Listing fault) {
    fault.rope = nullptr;
    catalogue.add(fault);
  };
  add(ragged_listing<KeyOffsetsNotCumulative>(
      "key-offsets-not-cumulative",
      "a sequence's packed keys, and their gradients, start at the length of the sequence before it and not "
      "at the sum of all before, which is wrong from the third on"));
  add(ragged_listing<MaskRowByPosition>(
      "mask-row-by-position",
      "under per-sequence alignment on one device, the mask's row is the query's position, kept within the "
      "mask, and not its index, which is wrong unless a sequence has as many queries as keys"));
  catalogue.add(cache_listing<QueryBlockSpansSequences>(
      "query-block-spans-sequences",
      "with packed or paged keys, and without a mask, a bias, segments or new keys, a block of 16 packed "
      "queries looks its sequence up once, so those of later sequences attend to the keys of the block's "
      "first query"));
  add(ragged_listing<ResultsLeftInSortedOrder>(
      "results-left-in-sorted-order",
      "packed sequences are sorted by falling q_len for the schedule, and O and LSE are stored in that "
      "order, which is wrong when a sequence has more queries than an earlier one"));
}

}  // namespace attncheck::kernels
