// Held-out faults in ragged and packed batches.
#include <algorithm>
#include <vector>

#include "kernels/faults/rare/rare.hpp"

namespace attncheck::kernels {
namespace {

// A longest sequence of one query does not mean that every sequence has one.
struct DecodePathSkipsOffsets : Serving {
  using Serving::Serving;
  static bool applies(const Call& call) { return present(call.cu_seqlens_q) && call.max_q_len == 1; }
  Place first_query(const Call& call, int64_t b) const override {
    return applies(call) ? Place{0, b} : Serving::first_query(call, b);
  }
  int64_t q_len(const Call& call, int64_t b) const override {
    if (!applies(call)) return Serving::q_len(call, b);
    return b < integer_at(call.cu_seqlens_q, sequence_count(call)) ? 1 : 0;
  }
};

// Rows are masked by the sequence's length alone. Of the two blocks that store such a row, the earlier wins.
struct SpareGroupRowsStored : Flash {
  Interval reach(const Query& query) const override {
    const Call& call = query.call;
    Interval keys = Flash::reach(query);
    const int64_t group = call.q.shape[1] / call.k.shape[1];
    if (!present(call.q_lens) || present(call.q_positions) || call.causal == 0 || call.prefix > 0 ||
        group > 16)
      return keys;
    if (query.i > 0 && query.i % (16 / group) == 0 && query.h % group < 16 % group)
      keys.highest = std::min(keys.highest, query.position - 1);
    return keys;
  }
};

// A loop over the sequences calls a dense kernel, and reshapes each result where it should transpose it.
struct PackedOutNotTransposed : Serving {
  using Serving::Serving;
  void store_results(const Call& call, const Sequence& sequence, const Call& dense,
                     int64_t b) const override {
    if (!present(call.cu_seqlens_q)) return Serving::store_results(call, sequence, dense, b);
    Call lse_alone = call;
    lse_alone.out = {};
    Serving::store_results(lse_alone, sequence, dense, b);
    const int64_t heads = call.out.shape[1];
    std::vector<float> row(static_cast<size_t>(call.out.shape[3]));
    for (int64_t n = 0; n < heads * sequence.q_len; ++n) {
      load_token(dense.out, {}, {b, n % sequence.q_len}, n / sequence.q_len, row);
      store_token(call.out, sequence.queries + n / heads, n % heads, row);
    }
  }
};

}  // namespace

void add_rare_packed_faults(Catalogue& catalogue) {
  catalogue.add(ragged_listing<DecodePathSkipsOffsets>(
      "decode-path-skips-offsets",
      "with packed queries and a max_q_len of 1, token b is taken for the query of sequence b without "
      "reading its offset, in both passes, so the queries after a sequence that has none attend to an "
      "earlier sequence's keys"));
  catalogue.add(ragged_listing<ForwardOnly<SpareGroupRowsStored>>(
      "spare-group-rows-stored",
      "in a ragged or packed call on one device, causal and without a prefix, a forward block of 16 "
      "rows holds 16 / group queries, rounded down, and its spare rows store the next query's first 16 "
      "mod group heads of each group under the causal limit of the block's last query, so for a group "
      "below 16 that does not divide it, those lose the key at their own position; the backward pass "
      "uses that O and LSE"));
  catalogue.add(ragged_listing<PackedOutNotTransposed>(
      "packed-out-not-transposed",
      "a sequence's O of [H, q_len, Dv] is reshaped into its packed tokens without a transpose, so with "
      "several heads and queries its rows are permuted; LSE is right, and the backward pass takes Delta "
      "from that O"));
}

}  // namespace attncheck::kernels
