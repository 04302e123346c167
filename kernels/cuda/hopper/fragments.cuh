// A warpgroup's matrices in registers.
//
// Of a [64, N] matrix, a thread holds two rows, 8 apart, and in every 8 columns two neighbours.
#pragma once

#include <type_traits>

#include "kernels/cuda/common/elements.cuh"
#include "kernels/cuda/hopper/tiling.hpp"

namespace attncheck::kernels::cuda::hopper {

constexpr int kQuad = 4;  // the lanes that share a row

// Where a thread's row r lies, with the warpgroups' matrices stacked and `thread` counted over them.
__device__ inline int row_of_thread(int thread, int r) {
  return thread / kWarpSize * 16 + lane_index() / kQuad + 8 * r;
}

__device__ inline int own_first_column() { return 2 * (lane_index() % kQuad); }

// How far a thread's column c lies beyond its first.
__device__ constexpr int column_step(int c) { return c / 2 * 8 + c % 2; }

template <int N>
struct Accumulator {
  static constexpr int kOwnColumns = N / kQuad;

  float values[2 * kOwnColumns];

  __device__ float& at(int r, int c) { return values[c / 2 * 4 + 2 * r + c % 2]; }

  // Calls body(value, r, c).
  template <class Body>
  __device__ void for_each(const Body& body) {
#pragma unroll
    for (int c = 0; c < kOwnColumns; ++c) {
      body(at(0, c), 0, c);
      body(at(1, c), 1, c);
    }
  }

  __device__ void clear() {
    for_each([](float& value, int, int) { value = 0.0F; });
  }

  // In memory, the warpgroup's threads take 16 bytes in turn. `own` is this thread's first.
  __device__ void store_interleaved(float4* own) const {
#pragma unroll
    for (int i = 0; i < 2 * kOwnColumns; i += 4)
      own[i / 4 * kWarpgroupThreads] = {values[i], values[i + 1], values[i + 2], values[i + 3]};
  }

  __device__ void load_interleaved(const float4* own) {
#pragma unroll
    for (int i = 0; i < 2 * kOwnColumns; i += 4) {
      const float4 four = own[i / 4 * kWarpgroupThreads];
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
  }
};

// Two values rounded to nearest even. Like fast_exp2 it is volatile, so that it stays between the waits
// where it is written.
template <class Element>
__device__ uint32_t pack(float low, float high) {
  uint32_t packed = 0;
  if constexpr (std::is_same_v<Element, __half>) {
    asm volatile("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  } else {
    asm volatile("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  }
  return packed;
}

__device__ inline float fast_exp2(float exponent) {
  float power = 0.0F;
  asm volatile("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

__device__ inline float fast_tanh(float argument) {
  float result = 0.0F;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(argument));
  return result;
}

// A matrix in the input type, as the left side of a product. Its layout is the accumulator's, in pairs.
template <class Element, int N>
struct Operand {
  uint32_t pairs[N / 4];

  __device__ void round_from(const Accumulator<N>& source) {
#pragma unroll
    for (int i = 0; i < N / 4; ++i) pairs[i] = pack<Element>(source.values[2 * i], source.values[2 * i + 1]);
  }
};

// Lane i of each quad ends with every lane's word i.
__device__ inline void transpose_in_quad(uint32_t (&words)[kQuad]) {
#pragma unroll
  for (int bit = 1; bit < kQuad; bit *= 2) {
    const bool upper = (lane_index() & bit) != 0;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if ((i & bit) != 0) continue;
      const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? words[i] : words[i + bit], bit);
      words[i] = upper ? received : words[i];
      words[i + bit] = upper ? words[i + bit] : received;
    }
  }
}

// A row of a [B, H, S, D] tensor. From token S on, nothing is stored.
struct Row {
  int batch, head, token;
};

template <int N>
__device__ void store_float32_row(Accumulator<N>& sums, int r, float factor, const attncheck_tensor& output,
                                  const Row& row) {
  const int channels =
      row.token < output.shape[2] ? static_cast<int>(output.shape[3]) - own_first_column() : 0;
  float* own =
      &element<float>(output, offset_of(output, row.batch, row.head, row.token) + own_first_column());
#pragma unroll
  for (int c = 0; c < Accumulator<N>::kOwnColumns; c += 2) {
    if (column_step(c) < channels)
      *reinterpret_cast<float2*>(own + column_step(c)) = {sums.at(r, c) * factor, sums.at(r, c + 1) * factor};
  }
}

// Stores `factor` times row r, 16 bytes a lane. The whole warp calls it. Rows of `output` have room for a
// whole last vector.
template <class Element, int N>
__device__ void store_row(Accumulator<N>& sums, int r, float factor, const attncheck_tensor& output,
                          const Row& row) {
  static_assert(N % (kQuad * kVectorChannels) == 0);
  const int first_channel = lane_index() % kQuad * kVectorChannels;
  const int channels = row.token < output.shape[2] ? static_cast<int>(output.shape[3]) - first_channel : 0;
  auto* vectors = reinterpret_cast<uint4*>(
      &element<Element>(output, offset_of(output, row.batch, row.head, row.token) + first_channel));
#pragma unroll
  for (int vector = 0; vector < N / kVectorChannels; vector += kQuad) {
    uint32_t words[kQuad];
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const int c = 2 * (vector + i);
      words[i] = pack<Element>(sums.at(r, c) * factor, sums.at(r, c + 1) * factor);
    }
    transpose_in_quad(words);
    if (vector * kVectorChannels < channels) vectors[vector] = {words[0], words[1], words[2], words[3]};
  }
}

}  // namespace attncheck::kernels::cuda::hopper
