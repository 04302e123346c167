// Held-out faults in latent attention and index lists.
#include <algorithm>

#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

struct RotaryInBothHalves : Flash {
  void attend_tile(const Query& query, const KvHead& head, KeyTile tile, std::vector<float>& scores,
                   Running& running) const override {
    const size_t latent = running.out.size(), half = latent / 2;
    scores.clear();
    for (int64_t n = tile.first; n < tile.end; ++n) {
      const auto part = [&](size_t first, size_t end) {
        return dot(std::span(query.q).subspan(first, end - first), head.k[n].subspan(first, end - first));
      };
      const float rotary = part(latent, query.q.size());
      const float product = (part(0, half) + rotary) + (part(half, latent) + rotary);
      scores.push_back(sees(query, n) ? score(query, n, product) : hidden_score());
    }
    raise_max(running, std::ranges::max(scores));
    accumulate(query, head, tile, scores, running);
  }
};

// The check dates from when the entries were positions in a sequence.
struct IndexBoundedByLength : Serving {
  using Serving::Serving;
  std::vector<int64_t> listed_slots(const Call& call, int64_t b, int64_t i) const override {
    std::vector<int64_t> slots = Serving::listed_slots(call, b, i);
    std::erase_if(slots, [&](int64_t slot) { return slot >= call.max_kv_len; });
    return slots;
  }
};

// The mask is computed before the loop, and the addresses, which are clamped, inside it.
struct ValidityOfFirstTile : Serving {
  using Serving::Serving;
  std::vector<int64_t> listed_slots(const Call& call, int64_t b, int64_t i) const override {
    const std::span<const int32_t> list = index_list(call, b, i);
    std::vector<int64_t> slots;
    for (size_t n = 0; n < list.size(); ++n) {
      if (list[n % 16] >= 0) slots.push_back(std::max(list[n], 0));
    }
    return slots;
  }
};

}  // namespace

void add_held_out_sparse_faults(Catalogue& catalogue) {
  catalogue.add(
      cache_listing<RotaryInBothHalves>("mla-rotary-in-both-halves",
                                        "two warps each take half of the latent channels of q.k, and both "
                                        "add the product over the rotary ones, which so counts twice",
                                        ATTNCHECK_V_IN_K));
  catalogue.add(
      cache_listing<IndexBoundedByLength>("index-bounded-by-max-kv-len",
                                          "an index list's entry is checked against max_kv_len, and not the "
                                          "pool's size, so slots from max_kv_len on are taken for none"));
  catalogue.add(cache_listing<ValidityOfFirstTile>(
      "index-validity-of-first-tile",
      "every tile of 16 entries of an index list is masked by the -1s of the first, so later real entries "
      "are lost, and later -1s are read as slot 0"));
}

}  // namespace attncheck::kernels
