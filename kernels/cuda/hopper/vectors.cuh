// Eight consecutive channels, moved 16 bytes at a time.
#pragma once

#include "kernels/cuda/common/elements.cuh"
#include "kernels/cuda/hopper/tiling.hpp"

namespace attncheck::kernels::cuda::hopper {

template <class Element>
struct alignas(16) Vector {
  Element channels[kVectorChannels];

  __device__ static Vector load(const attncheck_tensor& tensor, int64_t offset) {
    Vector vector;
    const auto* words = reinterpret_cast<const uint4*>(&element<Element>(tensor, offset));
    for (size_t i = 0; i < sizeof vector / sizeof(uint4); ++i)
      reinterpret_cast<uint4*>(&vector)[i] = words[i];
    return vector;
  }

  __device__ void store(const attncheck_tensor& tensor, int64_t offset) const {
    static_assert(sizeof(Vector) == sizeof(uint4));
    *reinterpret_cast<uint4*>(&element<Element>(tensor, offset)) = *reinterpret_cast<const uint4*>(this);
  }

  __device__ float operator[](int channel) const { return static_cast<float>(channels[channel]); }
};

}  // namespace attncheck::kernels::cuda::hopper
