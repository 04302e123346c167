// The CUDA runtime as these kernels use it: a status is checked, and a failure is an exception.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <limits>
#include <stdexcept>
#include <string>

#include "kernels/common/kernel.hpp"
#include "kernels/common/views.hpp"

namespace attncheck::kernels::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string(action) + ": " + cudaGetErrorString(status));
}

inline void check_launch(const char* kernel) { check(cudaGetLastError(), kernel); }

inline cudaStream_t stream_of(const attncheck_context& context) {
  return static_cast<cudaStream_t>(context.stream);
}

// Grids are one-dimensional, because only gridDim.x reaches past 65,535.
inline unsigned grid_of(int64_t blocks) {
  if (blocks > std::numeric_limits<int32_t>::max())
    throw std::length_error("the call needs 2^31 blocks or more");
  return static_cast<unsigned>(blocks);
}

// Of the current device; 0 where there is none.
inline int device_attribute(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 0;
  const bool known = cudaGetDevice(&device) == cudaSuccess &&
                     cudaDeviceGetAttribute(&value, attribute, device) == cudaSuccess;
  return known ? value : 0;
}

// 90 for sm_90.
inline int architecture() {
  return 10 * device_attribute(cudaDevAttrComputeCapabilityMajor) +
         device_attribute(cudaDevAttrComputeCapabilityMinor);
}

inline void require_sm80() {
  int devices = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&devices); status != cudaSuccess) {
    throw Unsupported(std::string("no usable GPU: ") + cudaGetErrorString(status));
  }
  if (architecture() < 80) {
    throw Unsupported("needs sm_80 or later, and this GPU is sm_" + std::to_string(architecture()));
  }
}

// The call as device code takes it: any batch, head and token may index the mask, the bias, the block map
// and the scales, and any batch the positions.
inline attncheck_attention with_broadcast_strides(attncheck_attention call) {
  for (attncheck_tensor* tensor :
       {&call.mask, &call.bias, &call.block_map, &call.q_scale, &call.k_scale, &call.v_scale})
    *tensor = broadcastable(*tensor);
  for (attncheck_tensor* list : {&call.q_positions, &call.kv_positions}) {
    if (list->rank == 1) *list = {list->data, list->dtype, 2, {1, list->shape[0]}, {0, 1}};
  }
  return call;
}

}  // namespace attncheck::kernels::cuda
