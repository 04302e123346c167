// Held-out faults in ragged and packed batches.
#include <algorithm>

#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

// The line is copied from that for the queries, and is right for self-attention.
struct KeyCountFromQueryOffsets : Serving {
  using Serving::Serving;
  int64_t kv_len(const Call& call, int64_t b) const override {
    if (!present(call.cu_seqlens_q) || !present(call.cu_seqlens_k) || present(call.mask) ||
        present(call.bias) || present(call.q_segments))
      return Serving::kv_len(call, b);
    return std::min(q_len(call, b), call.k.shape[2] - integer_at(call.cu_seqlens_k, b));
  }
};

// The offset is thought of as the length of the context, which cannot be negative.
struct SequenceOffsetClamped : Flash {
  int64_t sequence_offset(const Call& call, int64_t b) const override {
    return std::max<int64_t>(0, Flash::sequence_offset(call, b));
  }
};

// Sequences without queries are expected only as padding at the batch's end.
struct ScheduleEndsAtIdleSequence : Serving {
  using Serving::Serving;
  void store_results(const Call& call, const Sequence& sequence, const Call& dense,
                     int64_t b) const override {
    for (int64_t earlier = 0; earlier < b && present(call.cu_seqlens_q); ++earlier) {
      if (q_len(call, earlier) == 0) return;
    }
    Serving::store_results(call, sequence, dense, b);
  }
};

}  // namespace

void add_held_out_packed_faults(Catalogue& catalogue) {
  catalogue.add(ragged_listing<KeyCountFromQueryOffsets>(
      "key-count-from-query-offsets",
      "with packed queries and keys, and without a mask, a bias or segments, a sequence's number of keys "
      "comes from cu_seqlens_q, in both passes, so it has as many as queries, from its own first key on "
      "and as far as the tensor goes, and is aligned by that length"));
  catalogue.add(ragged_listing<SequenceOffsetClamped>(
      "sequence-offset-clamped-at-zero",
      "under per-sequence alignment, kv_len - q_len is clamped at 0, so a sequence with more queries "
      "than keys is aligned top-left for the causal mask, the window and ALiBi, in both passes"));
  catalogue.add(ragged_listing<ScheduleEndsAtIdleSequence>(
      "schedule-ends-at-idle-sequence",
      "with packed queries, the forward pass ends its schedule at the first sequence that has none, so O "
      "and LSE of all later sequences are not written; the backward pass uses that O and LSE"));
}

}  // namespace attncheck::kernels
