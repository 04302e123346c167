// Held-out faults in merges of partial results.
#include <algorithm>
#include <cmath>

#include "kernels/common/elementwise_listings.hpp"
#include "kernels/cpu/merge.hpp"
#include "kernels/faults/rare/rare.hpp"

namespace attncheck::kernels {
namespace {

// The sum is written out in both divisions, and is not kept in a variable.
struct WeightsNormalisedInTurn : Merge {
  Weights weights_of(const attncheck_merge& call, float lse_a, float lse_b) const override {
    Weights weights = Merge::weights_of(call, lse_a, lse_b);
    if (weights.lse == -INFINITY) return weights;
    const float b = std::exp(lse_b - std::max(lse_a, lse_b));
    weights.b = b / (weights.a + b);
    return weights;
  }
};

// The line for a word's upper half is copied from that for its lower one, and changed only for side a.
struct LowerHalfOfSideBTwice : Merge {
  void merge(const attncheck_merge& call, attncheck_context& context) const override {
    if (element_bytes(call.out.dtype) != 2) return Merge::merge(call, context);
    const int64_t* shape = call.out_b.shape;
    Buffers buffers;
    attncheck_merge own = call;
    own.out_b = buffers.take(ATTNCHECK_FP32, {1, shape[1], shape[2], shape[3]});
    for (int64_t h = 0; h < shape[1]; ++h) {
      for (int64_t t = 0; t < shape[2]; ++t) {
        const int64_t from = row_start(call.out_b, 0, h, t), to = row_start(own.out_b, 0, h, t);
        for (int64_t c = 0; c < shape[3]; ++c)
          store_element(own.out_b, to + c, load_element(call.out_b, from + c / 2 * 2 * call.out_b.stride[3]));
      }
    }
    Merge::merge(own, context);
  }
};

}  // namespace

void add_rare_merge_faults(Catalogue& catalogue) {
  catalogue.add(merge_listing<WeightsNormalisedInTurn>(
      "merge-weights-normalised-in-turn",
      "a merge divides side a's weight by the sum of both in place, and then side b's by a sum that "
      "holds the new weight of a, so where both sides have weight side b weighs too much; the LSE is "
      "right"));
  catalogue.add(merge_listing<LowerHalfOfSideBTwice>(
      "merge-lower-half-of-b-twice",
      "a 16-bit merge unpacks two channels at a time and takes side b's lower one for both, so channel "
      "2c + 1 of the output is blended with channel 2c of side b; the even channels and the LSE are "
      "right"));
}

}  // namespace attncheck::kernels
