// Held-out faults in ragged and packed batches.
#include <optional>
#include <vector>

#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

// The test for a batch of equally long drafts looks only at the total.
struct DivisibleBatchTakenAsUniform : Serving {
  using Serving::Serving;
  static int64_t share(const Call& call) {
    if (!present(call.cu_seqlens_q)) return 0;
    const int64_t sequences = sequence_count(call), tokens = integer_at(call.cu_seqlens_q, sequences);
    return tokens % sequences == 0 ? tokens / sequences : 0;
  }
  Place first_query(const Call& call, int64_t b) const override {
    return share(call) > 1 ? Place{0, b * share(call)} : Serving::first_query(call, b);
  }
  int64_t q_len(const Call& call, int64_t b) const override {
    return share(call) > 1 ? share(call) : Serving::q_len(call, b);
  }
};

struct QueriesAlignedToMaxKvLen : Flash {
  int64_t sequence_offset(const Call& call, int64_t b) const override {
    return call.per_sequence != 0 ? call.max_kv_len - integer_at(call.q_lens, b) : 0;
  }
};

// The spare rows let a sequence's last block add to the sums without a bound.
struct DqSumsReadWithoutPadding : Serving {
  using Serving::Serving;
  std::optional<Place> summed_in(const Call& call, int64_t row) const {
    for (int64_t b = 0; b < sequence_count(call); ++b) {
      const int64_t i = row - (first_query(call, b).slot + 16 * b);
      if (0 <= i && i < q_len(call, b)) return Place{b, i};
    }
    return std::nullopt;
  }
  void store_gradients(const Call& call, const Sequence& sequence, const Call& dense,
                       int64_t b) const override {
    if (!present(call.cu_seqlens_q)) return Serving::store_gradients(call, sequence, dense, b);
    Call keys_alone = call;
    keys_alone.dq = {};
    Serving::store_gradients(keys_alone, sequence, dense, b);
    for (int64_t i = 0; i < sequence.q_len; ++i) {
      const std::optional<Place> source = summed_in(call, sequence.queries.slot + i);
      std::vector<float> row(static_cast<size_t>(call.q.shape[3]));
      for (int64_t h = 0; h < call.q.shape[1]; ++h) {
        if (source) load_token(dense.dq, {}, *source, h, row);
        store_token(call.dq, sequence.queries + i, h, row);
      }
    }
  }
};

}  // namespace

void add_held_out_packed_faults(Catalogue& catalogue) {
  catalogue.add(ragged_listing<DivisibleBatchTakenAsUniform>(
      "divisible-batch-taken-as-uniform",
      "when the packed queries divide by the number of sequences, with at least 2 for each, they are cut "
      "into equal parts without reading cu_seqlens_q, so in an uneven batch queries join the wrong sequence "
      "or stand at the wrong position, in both passes"));
  catalogue.add(ragged_listing<QueriesAlignedToMaxKvLen>(
      "queries-aligned-to-max-kv-len",
      "under per-sequence alignment, query i stands at i + max_kv_len - q_len, with its own q_len but not "
      "its own kv_len, so a shorter sequence's queries stand too late for the causal mask, the window and "
      "ALiBi, in both passes"));
  catalogue.add(ragged_listing<DqSumsReadWithoutPadding>(
      "packed-dq-sums-read-without-padding",
      "the float32 sums for a packed dQ have 16 spare rows after each sequence, but the pass that converts "
      "them reads from cu_seqlens_q[b] on, without the 16 b, so later sequences get zeros and earlier rows' "
      "dQ; dK and dV are right"));
}

}  // namespace attncheck::kernels
