// A tile of tokens in shared memory, and the products that read it.
#pragma once

#include "kernels/cuda/hopper/fragments.cuh"
#include "kernels/cuda/hopper/ptx/barriers.cuh"
#include "kernels/cuda/hopper/ptx/wgmma.cuh"

namespace attncheck::kernels::cuda::hopper {

// kTokens tokens, as the copy engine leaves them: in each 128-byte row of a panel, 16-byte vector v is stored
// at v ^ (row % 8).
template <int kTokens, int kHeadDim>
struct alignas(1024) SharedTile {
  static constexpr int kPanels = panels_of(kHeadDim);
  static constexpr int kPanelVectors = kPanelChannels / kVectorChannels;
  static_assert(kTokens % 16 == 0);

  uint4 panels[kPanels][kTokens][kPanelVectors];

  __device__ uint4& vector(int token, int index) {
    return panels[index / kPanelVectors][token][(index ^ token) & (kPanelVectors - 1)];
  }
};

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

// Stores a warpgroup's matrix as tokens of a tile. `thread` is counted over the warpgroups, as rows are.
template <class Element, int kTokens, int N>
__device__ void store_operand(SharedTile<kTokens, N>& tile, const Operand<Element, N>& matrix, int thread) {
  // Each lane names one row of one of four 8 x 8 blocks.
  const int token = thread / kWarpSize * 16 + lane_index() % 16;
#pragma unroll
  for (int step = 0; step < N / 16; ++step) {
    const uint32_t* pairs = &matrix.pairs[4 * step];
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(&tile.vector(token, 2 * step + lane_index() / 16))),
                 "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
  }
}

// Starts dots = rows @ columns', or += with `accumulate`, as one commit.
template <class Element, int kColumns, int kHeadDim>
__device__ void start_dots(Accumulator<kColumns>& dots, const SharedTile<kWarpgroupRows, kHeadDim>& rows,
                           const SharedTile<kColumns, kHeadDim>& columns, bool accumulate = false) {
  const TileDescriptor<kWarpgroupRows> left(&rows);
  const TileDescriptor<kColumns> right(&columns);
  begin_products();
#pragma unroll
  for (int step = 0; step < kHeadDim / 16; ++step) {
    Wgmma<Element, kColumns>::from_shared(dots.values, left.channels(step), right.channels(step),
                                          accumulate || step > 0);
  }
  commit_products();
}

// Starts sums += weights @ columns, as one commit.
template <class Element, int kColumns, int kHeadDim>
__device__ void start_weighted_sum(Accumulator<kHeadDim>& sums, const Operand<Element, kColumns>& weights,
                                   const SharedTile<kColumns, kHeadDim>& columns) {
  const TileDescriptor<kColumns> right(&columns);
  pin(sums.values);
  begin_products();
#pragma unroll
  for (int step = 0; step < kColumns / 16; ++step)
    Wgmma<Element, kHeadDim>::from_registers(sums.values, &weights.pairs[4 * step], right.tokens(step));
  commit_products();
}

}  // namespace attncheck::kernels::cuda::hopper
