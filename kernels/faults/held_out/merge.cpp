// Held-out faults in merges of partial results.
#include <cmath>

#include "kernels/common/elementwise_listings.hpp"
#include "kernels/cpu/merge.hpp"
#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

struct EitherEmptySideEmptiesRow : Merge {
  Weights weights_of(const attncheck_merge& call, float lse_a, float lse_b) const override {
    if (lse_a == -INFINITY || lse_b == -INFINITY) return {0, 0, -INFINITY};
    return Merge::weights_of(call, lse_a, lse_b);
  }
};

// A copy may choose its kernel so, but a blend may not.
struct TypeChosenByElementSize : Merge {
  void merge(const attncheck_merge& call, attncheck_context& context) const override {
    attncheck_merge own = call;
    if (element_bytes(call.out.dtype) == 2)
      own.out.dtype = own.out_a.dtype = own.out_b.dtype = ATTNCHECK_FP16;
    Merge::merge(own, context);
  }
};

}  // namespace

void add_held_out_merge_faults(Catalogue& catalogue) {
  catalogue.add(merge_listing<EitherEmptySideEmptiesRow>(
      "merge-either-side-empties-row",
      "the guard for two empty sides joins its tests with or and not and, so a row with just one empty "
      "side also gives 0 and an LSE of -inf"));
  catalogue.add(merge_listing<TypeChosenByElementSize>(
      "merge-bf16-taken-for-fp16",
      "a merge chooses its kernel by the size of an element, so the bits of BF16 sides are read, blended "
      "and stored as FP16; the LSE is right"));
}

}  // namespace attncheck::kernels
