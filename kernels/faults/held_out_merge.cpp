// Held-out faults in merging two partial results.
#include "kernels/common/elementwise_listings.hpp"
#include "kernels/common/views.hpp"
#include "kernels/cpu/merge.hpp"
#include "kernels/faults/held_out.hpp"

namespace attncheck::kernels {
namespace {

// The LSE is merged in place, and a second block of threads reads it after the first has written it.
struct LseReadAfterWritten : Merge {
  void merge(const attncheck_merge& call, attncheck_context& context) const override {
    const auto channels = [&](int64_t first, int64_t count) {
      attncheck_merge part = call;
      for (attncheck_tensor* out : {&part.out, &part.out_a, &part.out_b}) *out = slice(*out, 3, first, count);
      return part;
    };
    if (call.out.shape[3] <= 128) return Merge::merge(call, context);
    Merge::merge(channels(0, 128), context);
    std::vector<float> unused(static_cast<size_t>(element_count(call.lse)));
    attncheck_merge rest = channels(128, call.out.shape[3] - 128);
    rest.lse_a = call.lse;
    rest.lse.data = unused.data();
    Merge::merge(rest, context);
  }
};

// The early exit copies the other side's output, and forgets its LSE.
struct EmptyAKeepsItsLse : Merge {
  Weights weights_of(const attncheck_merge& call, float lse_a, float lse_b) const override {
    const Weights weights = Merge::weights_of(call, lse_a, lse_b);
    return {weights.a, weights.b, std::isinf(lse_a) ? lse_a : weights.lse};
  }
};

// sigmoid(lse_b - lse_a) is b's weight, and not a's.
struct SigmoidReversed : Merge {
  Weights weights_of(const attncheck_merge& call, float lse_a, float lse_b) const override {
    const Weights weights = Merge::weights_of(call, lse_a, lse_b);
    return std::isinf(lse_a) || std::isinf(lse_b) ? weights : Weights{weights.b, weights.a, weights.lse};
  }
};

}  // namespace

void add_held_out_merge_faults(Catalogue& catalogue) {
  catalogue.add(merge_listing<LseReadAfterWritten>(
      "merge-lse-read-after-written",
      "channels from 128 on are weighted with the merged LSE in place of side a's"));
  catalogue.add(merge_listing<EmptyAKeepsItsLse>(
      "merge-empty-a-keeps-lse",
      "where side a is empty, the merged LSE is -inf and not side b's; the output is right"));
  catalogue.add(merge_listing<SigmoidReversed>(
      "merge-sigmoid-reversed",
      "where neither side is empty, each gets the other's weight; the LSE is right"));
}

}  // namespace attncheck::kernels
