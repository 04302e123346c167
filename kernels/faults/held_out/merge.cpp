// Held-out faults in merging two partial results.
#include "kernels/cpu/merge.hpp"
#include "kernels/common/elementwise_listings.hpp"
#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

struct MergeLseBlended : Merge {
  Weights weights_of(const attncheck_merge& call, float lse_a, float lse_b) const override {
    Weights weights = Merge::weights_of(call, lse_a, lse_b);
    if (weights.lse != -INFINITY) weights.lse = blend(lse_a, lse_b, weights);
    return weights;
  }
};

}  // namespace

void add_held_out_merge_faults(Catalogue& catalogue) {
  catalogue.add(
      merge_listing<MergeLseBlended>("merge-lse-blended",
                                     "the merged LSE is the weighted mean of the two, as if it were one more "
                                     "channel, so it is up to ln(2) too low; the output is right"));
}

}  // namespace attncheck::kernels
