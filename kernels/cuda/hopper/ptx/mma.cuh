// One warp's matrix instruction, and what feeds it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "kernels/cuda/hopper/ptx/barriers.cuh"

namespace attncheck::kernels::cuda::hopper {

// D[16, 8] += A[16, 16] @ B[16, 8]. A and D lie in registers as one warp's share of a wgmma's do.
template <class Element>
__device__ void multiply_add(float* d, const uint32_t* a, uint2 b) {
  if constexpr (std::is_same_v<Element, __half>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y));
  }
}

// Four 8 x 8 blocks of 16-bit words from shared memory. Lanes 8i to 8i + 7 name the rows of block i. Of each
// block, lane l gets words 2 (l % 4) and the next of row l / 4, or, transposed, of column l / 4.
template <bool kTransposed>
__device__ uint4 load_blocks(const uint4& row) {
  uint4 blocks;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(blocks.x), "=r"(blocks.y), "=r"(blocks.z), "=r"(blocks.w)
                 : "r"(shared_address(&row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(blocks.x), "=r"(blocks.y), "=r"(blocks.z), "=r"(blocks.w)
                 : "r"(shared_address(&row))
                 : "memory");
  }
  return blocks;
}

// Four E4M3 codes as two pairs of elements. It is exact.
template <class Element>
__device__ uint2 widen_e4m3(uint32_t codes) {
  uint2 halves;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      " cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(halves.x), "=r"(halves.y)
      : "r"(codes));
  if constexpr (std::is_same_v<Element, __half>) return halves;
  const auto upper_halves_of_floats = [](const uint32_t& pair) {
    const float2 wide = __half22float2(reinterpret_cast<const __half2&>(pair));
    return __byte_perm(__float_as_uint(wide.x), __float_as_uint(wide.y), 0x7632);
  };
  return {upper_halves_of_floats(halves.x), upper_halves_of_floats(halves.y)};
}

}  // namespace attncheck::kernels::cuda::hopper
