// Held-out faults in merges of partial results.
#include <algorithm>
#include <cmath>

#include "kernels/common/elementwise_listings.hpp"
#include "kernels/cpu/merge.hpp"
#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

struct Log1pOfWholeSum : Merge {
  Weights weights_of(const attncheck_merge& call, float lse_a, float lse_b) const override {
    Weights weights = Merge::weights_of(call, lse_a, lse_b);
    const float largest = std::max(lse_a, lse_b);
    if (largest != -INFINITY)
      weights.lse = largest + std::log1p(std::exp(lse_a - largest) + std::exp(lse_b - largest));
    return weights;
  }
};

struct MergedOutAssumedDense : Merge {
  void merge(const attncheck_merge& call, attncheck_context& context) const override {
    attncheck_merge own = call;
    own.out.stride[3] = 1;
    own.out.stride[1] = call.out.shape[3];
    own.out.stride[2] = call.out.shape[1] * call.out.shape[3];
    Merge::merge(own, context);
  }
};

}  // namespace

void add_held_out_merge_faults(Catalogue& catalogue) {
  catalogue.add(merge_listing<Log1pOfWholeSum>(
      "merge-log1p-of-whole-sum",
      "the merged LSE is the maximum plus log1p of the sum of both weights, which already holds the larger "
      "side's 1, so it is too high by ln(1.5) to ln(2); the output is right"));
  catalogue.add(merge_listing<MergedOutAssumedDense>(
      "merge-out-assumed-dense",
      "a merge writes its output as dense [T, H, D], whatever its strides, though it reads both sides with "
      "theirs; the LSE is right"));
}

}  // namespace attncheck::kernels
