// Kernels whose results are within the bound, but which declare that a row's bits do not depend on the rest.
#include <bit>

#include "kernels/faults/faults.hpp"
#include "kernels/variants/sequence_splits.hpp"

namespace attncheck::kernels {
namespace {

// A small batch gets more splits, to fill the GPU.
struct SplitsByBatchSize : SequenceSplits {
  int64_t keys_per_split(const Query& query) const override {
    return 32 * static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(query.call.q.shape[0])));
  }
};

struct SplitsByLongestSequence : SequenceSplits {
  int64_t keys_per_split(const Query& query) const override { return split_length(query.call.max_kv_len); }
};

struct SplitsOnlyInDecode : SequenceSplits {
  int64_t keys_per_split(const Query& query) const override { return own_q_len(query) == 1 ? 32 : INT32_MAX; }
};

constexpr int32_t kAdjacentPages = 1;

// Pages that follow each other in the pool can be loaded in larger tiles.
struct NotesAdjacentPages : Serving {
  using Serving::Serving;
  Call gather(const Call& call, std::span<const Sequence> sequences, Buffers& buffers) const override {
    const auto jumps = [](const std::optional<Place>& from, const std::optional<Place>& to) {
      return from && to && to->page != from->page && to->page != from->page + 1;
    };
    Call dense = Serving::gather(call, sequences, buffers);
    dense.config = kAdjacentPages;
    for (const Sequence& one : sequences) {
      if (std::ranges::adjacent_find(one.cached, jumps) != one.cached.end()) dense.config = 0;
    }
    return dense;
  }
};

struct TilesByPageOrder : SequenceSplits {
  int64_t keys_per_split(const Query& query) const override {
    return query.call.config == kAdjacentPages ? 64 : 16;
  }
};

}  // namespace

void add_invariance_faults(Catalogue& catalogue) {
  catalogue.add(cache_listing<SplitsByBatchSize>(
      "splits-by-batch-size", "a split's length follows the batch size, and so do a row's bits",
      ATTNCHECK_INVARIANT));
  catalogue.add(cache_listing<SplitsByLongestSequence>(
      "splits-by-longest-sequence", "a split's length follows max_kv_len, and so do a row's bits",
      ATTNCHECK_INVARIANT));
  catalogue.add(cache_listing<SplitsOnlyInDecode>(
      "splits-only-in-decode",
      "a lone query's keys are split, so its bits differ from the same row's in a prefill",
      ATTNCHECK_INVARIANT));
  catalogue.add(cache_listing<NotesAdjacentPages, TilesByPageOrder>(
      "tiles-by-page-order",
      "adjacent pages are taken in larger tiles, so a row's bits follow where its pages are",
      ATTNCHECK_INVARIANT));
}

}  // namespace attncheck::kernels
