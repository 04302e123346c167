// Elements of strided tensors, whose type is known only at run time.
#pragma once

#include <attncheck/plugin.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstdint>

namespace attncheck::kernels::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffffU;

__device__ inline int64_t thread_in_grid() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// Tells the compiler that all lanes hold one value, so that it may use uniform registers and branches.
template <class Value>
__device__ Value warp_uniform(Value value) {
  return __shfl_sync(kAllLanes, value, 0);
}

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }

// Peels the fastest-moving coordinate off a flat index.
template <class Index, class Size>
__device__ Index take_coordinate(Index& index, Size size) {
  const Index coordinate = index % static_cast<Index>(size);
  index /= static_cast<Index>(size);
  return coordinate;
}

__device__ inline int64_t offset_of(const attncheck_tensor& tensor, int64_t batch, int64_t head, int64_t row,
                                    int64_t column = 0) {
  return batch * tensor.stride[0] + head * tensor.stride[1] + row * tensor.stride[2] +
         column * tensor.stride[3];
}

template <class Element>
__device__ Element& element(const attncheck_tensor& tensor, int64_t offset) {
  return static_cast<Element*>(tensor.data)[offset];
}

// Returns body<Element>() for the floating-point type that `dtype` names.
template <class Body>
__device__ auto with_element_type(uint32_t dtype, const Body& body) {
  if (dtype == ATTNCHECK_BF16) return body.template operator()<__nv_bfloat16>();
  if (dtype == ATTNCHECK_FP16) return body.template operator()<__half>();
  return body.template operator()<float>();
}

__device__ inline float load_float(const attncheck_tensor& tensor, int64_t offset) {
  return with_element_type(
      tensor.dtype, [&]<class Element>() { return static_cast<float>(element<Element>(tensor, offset)); });
}

// Conversions round to nearest even.
__device__ inline void store_float(const attncheck_tensor& tensor, int64_t offset, float value) {
  with_element_type(tensor.dtype,
                    [&]<class Element>() { element<Element>(tensor, offset) = static_cast<Element>(value); });
}

__device__ inline float round_to(uint32_t dtype, float value) {
  return with_element_type(dtype,
                           [&]<class Element>() { return static_cast<float>(static_cast<Element>(value)); });
}

// Over aligned groups of `lanes` lanes, a power of two. The whole warp calls these.
__device__ inline float sum_over_lanes(float value, int lanes) {
#pragma unroll
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

__device__ inline float max_over_lanes(float value, int lanes) {
#pragma unroll
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

}  // namespace attncheck::kernels::cuda
