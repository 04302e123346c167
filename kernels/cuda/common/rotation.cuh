// The arithmetic of RoPE on one pair of channels.
#pragma once

#include "kernels/cuda/common/elements.cuh"

namespace attncheck::kernels::cuda {

// The intrinsics pin each rounding: the cosine product is rounded, and the sine product is fused.
// The caller's store rounds the results to `dtype`.
__device__ inline void rotate(float& a, float& b, float cos, float sin, uint32_t rounding, uint32_t dtype) {
  float a_cos = __fmul_rn(a, cos);
  float b_cos = __fmul_rn(b, cos);
  if (rounding != ATTNCHECK_ROUNDING_SINGLE) {
    a_cos = round_to(dtype, a_cos);
    b_cos = round_to(dtype, b_cos);
  }
  const float first = __fmaf_rn(-b, sin, a_cos);
  b = __fmaf_rn(a, sin, b_cos);
  a = first;
}

// PyTorch's order: each product is rounded to `dtype`, and nothing is fused.
__device__ inline void rotate_eagerly(float& a, float& b, float cos, float sin, uint32_t dtype) {
  const auto product = [&](float x, float factor) { return round_to(dtype, __fmul_rn(x, factor)); };
  const float first = __fsub_rn(product(a, cos), product(b, sin));
  b = __fadd_rn(product(b, cos), product(a, sin));
  a = first;
}

}  // namespace attncheck::kernels::cuda
