// Faults in merging two partial results.
#include "kernels/cpu/merge.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "kernels/common/elementwise_listings.hpp"
#include "kernels/common/views.hpp"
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

struct MergeLseBlended : Merge {
  Weights weights_of(const attncheck_merge& call, float lse_a, float lse_b) const override {
    Weights weights = Merge::weights_of(call, lse_a, lse_b);
    if (weights.lse != -INFINITY) weights.lse = blend(lse_a, lse_b, weights);
    return weights;
  }
};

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
  catalogue.add(merge_listing<LseReadAfterWritten>(
      "merge-lse-read-after-written",
      "channels from 128 on are weighted with the merged LSE in place of side a's"));
  catalogue.add(merge_listing<EmptyAKeepsItsLse>(
      "merge-empty-a-keeps-lse",
      "where side a is empty, the merged LSE is -inf and not side b's; the output is right"));
  catalogue.add(merge_listing<SigmoidReversed>(
      "merge-sigmoid-reversed",
      "where neither side is empty, each gets the other's weight; the LSE is right"));
  catalogue.add(merge_listing<MergeInWholePacks>(
      "merge-in-whole-packs",
      "a merge writes whole packs of 16 bytes, and leaves the channels after the last one unwritten"));
  catalogue.add(merge_listing<MergeDifferenceKeepsSign>(
      "merge-difference-keeps-sign",
      "the merged LSE is max + log1p(exp(b - a)), without the absolute value, so it is too high where side b "
      "is larger; the output is right"));
  catalogue.add(
      merge_listing<MergeLseBlended>("merge-lse-blended",
                                     "the merged LSE is the weighted mean of the two, as if it were one more "
                                     "channel, so it is up to ln(2) too low; the output is right"));
  catalogue.add(merge_listing<Log1pOfWholeSum>(
      "merge-log1p-of-whole-sum",
      "the merged LSE is the maximum plus log1p of the sum of both weights, which already holds the larger "
      "side's 1, so it is too high by ln(1.5) to ln(2); the output is right"));
  catalogue.add(merge_listing<MergedOutAssumedDense>(
      "merge-out-assumed-dense",
      "a merge writes its output as dense [T, H, D], whatever its strides, though it reads both sides with "
      "theirs; the LSE is right"));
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
