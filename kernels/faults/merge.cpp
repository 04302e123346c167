// Faults in merging two partial results.
#include "kernels/cpu/merge.hpp"

#include <algorithm>
#include <numbers>

#include "kernels/common/elementwise_listings.hpp"
#include "kernels/faults/faults.hpp"

namespace attncheck::kernels {
namespace {

struct PartsInBase2 : Merge {
  Weights weights_of(const attncheck_merge& call, float lse_a, float lse_b) const override {
    constexpr float kLn2 = std::numbers::ln2_v<float>;
    const Weights weights = Merge::weights_of(call, lse_a * kLn2, lse_b * kLn2);
    return {weights.a, weights.b, weights.lse / kLn2};
  }
};

struct MergeWithoutMaximum : Merge {
  Weights weights_of(const attncheck_merge& call, float lse_a, float lse_b) const override {
    if (std::isinf(lse_a) || std::isinf(lse_b)) return Merge::weights_of(call, lse_a, lse_b);
    const float a = std::exp(lse_a), b = std::exp(lse_b);
    return {a / (a + b), b / (a + b), std::log(a + b)};
  }
};

struct MergeRelativeToA : Merge {
  Weights weights_of(const attncheck_merge& call, float lse_a, float lse_b) const override {
    if (std::isinf(lse_a)) return Merge::weights_of(call, lse_a, lse_b);
    const float ratio = std::exp(lse_b - lse_a);
    return {1 / (1 + ratio), ratio / (1 + ratio), lse_a + std::log1p(ratio)};
  }
};

struct MergeOfTwoEmptySides : Merge {
  Weights weights_of(const attncheck_merge& /*call*/, float lse_a, float lse_b) const override {
    const float largest = std::max(lse_a, lse_b);
    const float a = std::exp(lse_a - largest), b = std::exp(lse_b - largest);
    return {a / (a + b), b / (a + b), largest + std::log(a + b)};
  }
};

struct MergeTrustsPlusInf : Merge {
  float load_lse(const attncheck_tensor& lse, int64_t h, int64_t t) const override {
    return load_element(lse, h * lse.shape[2] + t);
  }
};

struct MergeLseByToken : Merge {
  float load_lse(const attncheck_tensor& lse, int64_t h, int64_t t) const override {
    return Merge::load_lse(lse, 0, t * lse.shape[1] + h);
  }
};

struct MergeReturnsMaximum : Merge {
  Weights weights_of(const attncheck_merge& call, float lse_a, float lse_b) const override {
    const Weights weights = Merge::weights_of(call, lse_a, lse_b);
    return {weights.a, weights.b, std::max(lse_a, lse_b)};
  }
};

struct MergeWeightsNarrowed : Merge {
  Weights weights_of(const attncheck_merge& call, float lse_a, float lse_b) const override {
    const Weights weights = Merge::weights_of(call, lse_a, lse_b);
    return {rounded(call.out.dtype, weights.a), rounded(call.out.dtype, weights.b), weights.lse};
  }
};

struct MergeMultipliesByZero : Merge {
  float blend(float a, float b, Weights weights) const override { return weights.a * a + weights.b * b; }
};

struct MergeBWithStridesOfA : Merge {
  void merge(const attncheck_merge& call, attncheck_context& context) const override {
    attncheck_merge shared = call;
    std::ranges::copy(call.out_a.stride, shared.out_b.stride);
    Merge::merge(shared, context);
  }
};

}  // namespace

void add_merge_faults(Catalogue& catalogue) {
  catalogue.add(
      merge_listing<PartsInBase2>("merge-base-2", "a merge takes natural logarithms for those in base 2"));
  catalogue.add(
      merge_listing<MergeWithoutMaximum>("merge-without-maximum", "a merge exponentiates LSE as it is"));
  catalogue.add(merge_listing<MergeRelativeToA>("merge-relative-to-a",
                                                "a merge subtracts side a's LSE, and not the larger one"));
  catalogue.add(merge_listing<MergeOfTwoEmptySides>("merge-both-empty", "two empty sides give NaN"));
  catalogue.add(merge_listing<MergeTrustsPlusInf>("merge-plus-inf",
                                                  "FlashAttention-2's +inf is not taken for an empty side"));
  catalogue.add(merge_listing<MergeLseByToken>("merge-lse-by-token", "a merge reads LSE as [T, H]"));
  catalogue.add(merge_listing<MergeReturnsMaximum>("merge-lse-is-maximum", "a merge returns the larger LSE"));
  catalogue.add(merge_listing<MergeWeightsNarrowed>("merge-weights-narrowed",
                                                    "a merge rounds its weights to the type of out"));
  catalogue.add(
      merge_listing<MergeMultipliesByZero>("merge-nan-times-zero", "an empty side's NaN is multiplied by 0"));
  catalogue.add(
      merge_listing<MergeBWithStridesOfA>("merge-b-with-a-strides", "out_b is read with out_a's strides"));
}

}  // namespace attncheck::kernels
