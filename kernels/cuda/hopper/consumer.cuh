// A consumer warpgroup's side of the pipeline: waiting for tiles, multiplying by them, and handing them back.
#pragma once

#include "kernels/cuda/hopper/fragments.cuh"
#include "kernels/cuda/hopper/ptx/wgmma.cuh"

namespace attncheck::kernels::cuda::hopper {

// Describes a SharedTile to wgmma, from any 16 channels or any 16 tokens on.
template <int kTokens>
class TileDescriptor {
 public:
  __device__ explicit TileDescriptor(const void* tile) : start_(shared_address(tile) / kUnit) {}

  __device__ uint64_t channels(int step) const {
    constexpr int kStepsInPanel = kPanelChannels / 16;
    return at(step / kStepsInPanel * kPanelBytes + step % kStepsInPanel * 32);
  }

  __device__ uint64_t tokens(int step) const { return at(step * 16 * kRowBytes); }

 private:
  static constexpr uint32_t kUnit = 16;
  static constexpr uint32_t kRowBytes = 2 * kPanelChannels;
  static constexpr uint32_t kPanelBytes = kTokens * kRowBytes;
  // The leading offset steps from panel to panel, and the stride offset over 8 tokens.
  static constexpr uint32_t kLeadingOffset = kPanelBytes / kUnit << 16;
  static constexpr uint64_t kStrideOffset = uint64_t{8 * kRowBytes / kUnit} << 32;
  static constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;

  __device__ uint64_t at(uint32_t bytes) const {
    return kSwizzle128 | kStrideOffset | (start_ + (kLeadingOffset + bytes / kUnit));
  }

  uint32_t start_;
};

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
    if ((flags & kLastOfItem) != 0) shared_.resident_empty[warpgroup_].arrive();
  }

  // The warpgroups issue their products in turn, so that one's exponentials run under another's products.
  __device__ void take_turn() const {
    if constexpr (kTakesTurns) named_barrier_sync(1 + warpgroup_, 2 * kWarpgroupThreads);
  }

  __device__ void pass_turn() const {
    if constexpr (kTakesTurns)
      named_barrier_arrive(1 + (warpgroup_ + 1) % C::kWarpgroups, 2 * kWarpgroupThreads);
  }

  // Starts dots = resident @ streamed', or += with `accumulate`, as one commit.
  __device__ void start_dots(Scores& dots, int operand, Place slot, bool accumulate = false) {
    const TileDescriptor<kWarpgroupRows> rows(&shared_.resident[warpgroup_][operand]);
    const TileDescriptor<C::kColumns> columns(&shared_.streamed[operand][slot.stage()]);
    begin_products();
#pragma unroll
    for (int step = 0; step < C::kHeadDim / 16; ++step) {
      Wgmma<Element, C::kColumns>::from_shared(dots.values, rows.channels(step), columns.channels(step),
                                               accumulate || step > 0);
    }
    commit_products();
  }

  // Starts sums += weights @ streamed, as one commit.
  __device__ void start_weighted_sum(Sums& sums, const Weights& weights, int operand, Place slot) {
    const TileDescriptor<C::kColumns> columns(&shared_.streamed[operand][slot.stage()]);
    pin(sums.values);
    begin_products();
#pragma unroll
    for (int step = 0; step < C::kColumns / 16; ++step) {
      Wgmma<Element, C::kHeadDim>::from_registers(sums.values, &weights.pairs[4 * step],
                                                  columns.tokens(step));
    }
    commit_products();
  }

 private:
  // The passes over keys measured as fast or faster without.
  static constexpr bool kTakesTurns = C::kRowsAreQueries && C::kWarpgroups > 1;

  Shared<C>& shared_;
  const int warpgroup_;
  uint32_t item_parity_ = 0;
};

}  // namespace attncheck::kernels::cuda::hopper
