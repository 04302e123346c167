// Held-out faults in new keys, and appending them.
#include "kernels/faults/rare/rare.hpp"
#include "kernels/variants/sequence_splits.hpp"

namespace attncheck::kernels {
namespace {

// The dense call does not otherwise say whether its last keys are new.
struct TellsOfNewKeys : Serving {
  using Serving::Serving;
  Call gather(const Call& call, std::span<const Sequence> sequences, Buffers& buffers) const override {
    Call dense = Serving::gather(call, sequences, buffers);
    dense.k_new = call.k_new;
    return dense;
  }
};

// The key is folded in after the loop, on the assumption that a token always sees itself.
struct DecodeNewKeyUnmasked : Flash {
  static bool is_new_key(const Query& query, int64_t n) {
    return present(query.call.k_new) && own_q_len(query) == 1 && query.i == 0 && n == own_kv_len(query) - 1;
  }
  bool sees(const Query& query, int64_t n) const override {
    return is_new_key(query, n) || Flash::sees(query, n);
  }
  bool skips(const Query& query, KeyTile tile) const override {
    const int64_t last = own_kv_len(query) - 1;
    return !(tile.first <= last && last < tile.end && is_new_key(query, last)) && Flash::skips(query, tile);
  }
};

// With pages the table selects the sequence, so the append has no batch offset of its own.
struct DenseAppendWithoutBatchOffset : Serving {
  using Serving::Serving;
  Place append_place(const Call& call, int64_t b, int64_t i) const override {
    Place place = Serving::append_place(call, b, i);
    if (!is_paged(call)) place.page = 0;
    return place;
  }
};

}  // namespace

void add_rare_new_key_faults(Catalogue& catalogue) {
  catalogue.add(cache_listing<DecodeNewKeyUnmasked, TellsOfNewKeys>(
      "decode-new-key-unmasked",
      "a sequence of one query attends to its new key without masking it, so it sees that key even when "
      "the mask, the segments, or a top-left causal mask or window hides it; a bias of -inf still does, "
      "and the cached keys are right"));
  catalogue.add(cache_listing<DenseAppendWithoutBatchOffset>(
      "dense-append-without-batch-offset",
      "an append to a dense cache lacks the batch row's offset, so every sequence writes its new keys "
      "and values to its own positions in the first batch row, and the other rows do not get theirs; O "
      "is right",
      ATTNCHECK_APPENDS));
}

}  // namespace attncheck::kernels
