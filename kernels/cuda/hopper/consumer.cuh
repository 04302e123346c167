// A consumer warpgroup's side of the pipeline: waiting for tiles, multiplying by them, and handing them back.
#pragma once

#include <climits>

#include "kernels/cuda/hopper/pipeline.cuh"

namespace attncheck::kernels::cuda::hopper {

template <class C>
class Consumer {
 public:
  using Element = typename C::Element;
  using Scores = Accumulator<C::kColumns>;
  using Weights = Operand<Element, C::kColumns>;
  using Sums = Accumulator<C::kHeadDim>;
  using Place = Slot<C::kStages>;

  __device__ Consumer(Shared<C>& shared, int warpgroup) : shared_(shared), warpgroup_(warpgroup) {
    if (warpgroup == C::kWarpgroups - 1) pass_turn();
  }

  // Waits for a step and its first operand. Returns its flags.
  __device__ unsigned await_step(Place slot) {
    await(0, slot);
    return warp_uniform(shared_.steps[slot.stage()].flags);
  }

  __device__ void await_rows_if_first(unsigned flags) {
    if ((flags & kFirstOfItem) == 0) return;
    shared_.resident_full[warpgroup_].wait(item_parity_);
    item_parity_ ^= 1;
  }

  __device__ void await(int operand, Place slot) { shared_.full[operand][slot.stage()].wait(slot.parity()); }
  __device__ void release(int operand, Place slot) { shared_.empty[operand][slot.stage()].arrive(); }

  // Call it once a step's products with the rows have finished.
  __device__ void release_rows_if_last(unsigned flags) {
    if ((flags & kLastOfItem) == 0) return;
    shared_.resident_empty[warpgroup_].arrive();
    if constexpr (C::kFused) shared_.resident_empty[warpgroup_ ^ 1].arrive();  // dQ reads all keys
  }

  // The warpgroups issue their products in turn, so that one's exponentials run under another's products.
  __device__ void take_turn() const {
    if constexpr (kTakesTurns) named_barrier_sync(1 + warpgroup_, 2 * kWarpgroupThreads);
  }

  __device__ void pass_turn() const {
    if constexpr (kTakesTurns)
      named_barrier_arrive(1 + (warpgroup_ + 1) % C::kWarpgroups, 2 * kWarpgroupThreads);
  }

  __device__ void start_dots(Scores& dots, int operand, Place slot, bool accumulate = false) {
    hopper::start_dots<Element>(dots, shared_.resident[warpgroup_][operand],
                                shared_.streamed[operand][slot.stage()], accumulate);
  }

  __device__ void start_weighted_sum(Sums& sums, const Weights& weights, int operand, Place slot) {
    hopper::start_weighted_sum(sums, weights, shared_.streamed[operand][slot.stage()]);
  }

 private:
  // The passes over keys measured as fast or faster without.
  static constexpr bool kTakesTurns = C::kRowsAreQueries && C::kWarpgroups > 1;

  Shared<C>& shared_;
  const int warpgroup_;
  uint32_t item_parity_ = 0;
};

// Stores factors[r] times each row, and clears the accumulator for the next item. `output` is in the input
// type, or, for a ring's partial O and dQ, in float32. Rows from `end_row` on are another sequence's.
template <class C, int N>
__device__ void store_rows(Accumulator<N>& sums, const float (&factors)[2], const attncheck_tensor& output,
                           const Item& item, int end_row = INT_MAX) {
  const auto place = [&](int r) {
    const int row = item.first_row + own_row(r);
    return Row{item.batch, item.head, row < end_row ? row : INT_MAX};
  };
  if (C::kGeneral && C::kRowsAreQueries && output.dtype == ATTNCHECK_FP32) {
#pragma unroll
    for (int r = 0; r < 2; ++r) store_float32_row(sums, r, factors[r], output, place(r));
  } else {
#pragma unroll
    for (int r = 0; r < 2; ++r) store_row<typename C::Element>(sums, r, factors[r], output, place(r));
  }
  sums.clear();
}

}  // namespace attncheck::kernels::cuda::hopper
