// Held-out faults in merging two partial results.
#include <algorithm>

#include "kernels/common/elementwise_listings.hpp"
#include "kernels/cpu/merge.hpp"
#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

// A thread takes 16 bytes, and their number is rounded down.
struct MergeInWholePacks : Merge {
  void merge(const attncheck_merge& call, attncheck_context& context) const override {
    const int64_t pack = 16 / element_bytes(call.out.dtype);
    attncheck_merge covered = call;
    if (call.out.shape[3] > pack) covered.out.shape[3] -= call.out.shape[3] % pack;
    Merge::merge(covered, context);
  }
};

struct MergeDifferenceKeepsSign : Merge {
  Weights weights_of(const attncheck_merge& call, float lse_a, float lse_b) const override {
    Weights weights = Merge::weights_of(call, lse_a, lse_b);
    if (!std::isinf(lse_a) && !std::isinf(lse_b))
      weights.lse = std::max(lse_a, lse_b) + std::log1p(std::exp(lse_b - lse_a));
    return weights;
  }
};

}  // namespace

void add_held_out_merge_faults(Catalogue& catalogue) {
  catalogue.add(merge_listing<MergeInWholePacks>(
      "merge-in-whole-packs",
      "a merge writes whole packs of 16 bytes, and leaves the channels after the last one unwritten"));
  catalogue.add(merge_listing<MergeDifferenceKeepsSign>(
      "merge-difference-keeps-sign",
      "the merged LSE is max + log1p(exp(b - a)), without the absolute value, so it is too high where side b "
      "is larger; the output is right"));
}

}  // namespace attncheck::kernels
