// Asynchronous copies between global and shared memory. A load counts its bytes on a barrier.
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

// The same for data that is read once, which L2 should give up before anything else.
__device__ inline void stream_box(void* to, const CUtensorMap& map, Barrier& barrier, int channel, int token,
                                  int head, int batch) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;\n"
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], policy; }" ::"r"(shared_address(to)),
      "l"(&map), "r"(barrier.address()), "r"(channel), "r"(token), "r"(head), "r"(batch)
      : "memory");
}

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Into L2 only.
__device__ inline void prefetch_box(const CUtensorMap& map, int channel, int token, int head, int batch) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(channel),
               "r"(token), "r"(head), "r"(batch));
}

__device__ inline void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// One thread's copy, without the copy engine. Unless it `reads`, it writes zeros, and `from` may be anything.
__device__ inline void copy_vector(uint4& to, const uint4* from, bool reads) {
  asm volatile(
      "{ .reg .pred skips; setp.eq.b32 skips, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, "
      "skips; }" ::"r"(shared_address(&to)),
      "l"(from), "r"(int{reads})
      : "memory");
}

__device__ inline void wait_for_vectors() { asm volatile("cp.async.wait_all;" ::: "memory"); }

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

// Starts to = from, or with `adds`, to += from.
template <int kCount>
__device__ void store_array(float4* to, const float4 (&from)[kCount], bool adds) {
  if (adds) {
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
                 "r"(shared_address(from)), "n"(sizeof from)
                 : "memory");
  } else {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to),
                 "r"(shared_address(from)), "n"(sizeof from)
                 : "memory");
  }
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Until this thread's stores have read their sources, and until they have written.
__device__ inline void wait_for_store_sources() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}
__device__ inline void wait_for_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Orders the copy engine's accesses to global memory with this thread's own.
__device__ inline void fence_copy_engine() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

}  // namespace attncheck::kernels::cuda::hopper
