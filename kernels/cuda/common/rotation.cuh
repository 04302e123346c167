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

}  // namespace attncheck::kernels::cuda
