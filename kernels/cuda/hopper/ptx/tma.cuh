// Asynchronous copies from global to shared memory. Each counts its bytes on a barrier.
#pragma once

#include <cuda.h>

#include "kernels/cuda/hopper/ptx/barriers.cuh"

namespace attncheck::kernels::cuda::hopper {

// One box of the map. What lies outside the tensor arrives as zeros, and is counted too.
__device__ inline void load_box(void* to, const CUtensorMap& map, Barrier& barrier, int channel, int token,
                                int head, int batch) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(shared_address(to)),
      "l"(&map), "r"(barrier.address()), "r"(channel), "r"(token), "r"(head), "r"(batch)
      : "memory");
}

// Into L2 only.
__device__ inline void prefetch_box(const CUtensorMap& map, int channel, int token, int head, int batch) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(channel),
               "r"(token), "r"(head), "r"(batch));
}

// Both addresses are multiples of 16.
template <class Element, int kCount>
__device__ void load_array(Element (&to)[kCount], const Element* from, Barrier& barrier) {
  static_assert(sizeof to % 16 == 0);
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(to)),
      "l"(from), "n"(sizeof to), "r"(barrier.address())
      : "memory");
}

}  // namespace attncheck::kernels::cuda::hopper
