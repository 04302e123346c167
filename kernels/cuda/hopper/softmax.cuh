// The online softmax of a thread's two rows.
#pragma once

#include "kernels/cuda/hopper/fragments.cuh"

namespace attncheck::kernels::cuda::hopper {

// For the passes that no backward pass follows. The hardware's tanh is good to 2^-11.
template <int N>
__device__ void scale_and_cap(Accumulator<N>& scores, float scale, float softcap) {
  scores.for_each([&](float& score, int, int) { score *= scale; });
  if (softcap == 0.0F) return;
  const float inverse = __fdividef(1.0F, softcap);
  scores.for_each([&](float& score, int, int) { score = softcap * fast_tanh(score * inverse); });
}

// Weights are exp(scale * (score - reference)). A row's reference is a maximum that it has seen, and moves
// only when a weight would pass 2^kHeadroom, so most tiles need no shuffle and no rescaling of the output.
class OnlineSoftmax {
 public:
  __device__ explicit OnlineSoftmax(float scale) : scale_(scale), log2_scale_(scale * kLog2E) { restart(); }

  // Turns scores into weights. Returns whether the warp must multiply its earlier sums by `shrink`.
  template <int N>
  __device__ bool absorb(Accumulator<N>& scores, float (&shrink)[2]) {
    float highest[2] = {-INFINITY, -INFINITY};
    scores.for_each([&](float score, int r, int) { highest[r] = fmaxf(highest[r], score); });
    float offset[2];
    bool unfit = false;
    for (int r = 0; r < 2; ++r) {
      offset[r] = reference_[r] * log2_scale_;
      unfit |= (fmaf(highest[r], log2_scale_, -offset[r]) > kHeadroom) | (fabsf(offset[r]) > kLargestOffset);
    }
    const bool moves = __any_sync(kAllLanes, unfit) != 0;
    if (moves) {
      float base[2];
      for (int r = 0; r < 2; ++r) {
        const float moved = fmaxf(reference_[r], max_over_lanes(highest[r], kQuad));
        base[r] = moved == -INFINITY ? 0.0F : moved;
        shrink[r] = fast_exp2((reference_[r] - base[r]) * log2_scale_);
        sum_[r] *= shrink[r];
        reference_[r] = moved;
        offset[r] = 0.0F;
      }
      scores.for_each([&](float& score, int r, int) { score -= base[r]; });
    }
    scores.for_each([&](float& score, int r, int) {
      score = fast_exp2(fmaf(score, log2_scale_, -offset[r]));
      sum_[r] += score;
    });
    return moves;
  }

  struct Totals {
    float normaliser[2];  // 0 for an empty row
    float lse[2];
    float reference[2], sum[2];  // what a merge needs in place of the LSE, which is rounded more
  };

  // Ends the rows and starts new ones.
  __device__ Totals finish() {
    Totals totals{};
    for (int r = 0; r < 2; ++r) {
      const float sum = sum_over_lanes(sum_[r], kQuad);
      totals.normaliser[r] = sum == 0.0F ? 0.0F : __fdividef(1.0F, sum);
      totals.reference[r] = reference_[r];
      totals.sum[r] = sum;
      totals.lse[r] = fmaf(reference_[r], scale_, __logf(sum));
    }
    restart();
    return totals;
  }

  // A sink joins the rows' sums alone.
  __device__ void add_sink(Totals& totals, float sink, bool in_lse) const {
    for (int r = 0; r < 2; ++r) {
      const float reference = totals.reference[r] * scale_;
      const float highest = fmaxf(reference, sink);
      if (highest == -INFINITY) continue;
      const float shrink = fast_exp2((reference - highest) * kLog2E);
      const float sum = fmaf(totals.sum[r], shrink, fast_exp2((sink - highest) * kLog2E));
      totals.normaliser[r] = __fdividef(shrink, sum);
      if (in_lse) totals.lse[r] = highest + __logf(sum);
    }
  }

 private:
  static constexpr float kHeadroom = 8.0F;
  // Beyond this, the rounding of the offset would swamp the exponent, so the reference is subtracted first.
  static constexpr float kLargestOffset = 4096.0F;

  __device__ void restart() {
    reference_[0] = reference_[1] = -INFINITY;
    sum_[0] = sum_[1] = 0.0F;
  }

  const float scale_, log2_scale_;
  float reference_[2];
  float sum_[2];  // of this thread's columns
};

}  // namespace attncheck::kernels::cuda::hopper
