// Programmatic dependent launch: a grid may start before the one ahead of it on the stream has ended.
#pragma once

#include "kernels/cuda/common/runtime.hpp"

namespace attncheck::kernels::cuda::hopper {

// Lets the next grid, if it asks to, start on the multiprocessors that this one leaves.
__device__ inline void admit_next_grid() { asm volatile("griddepcontrol.launch_dependents;"); }

// Returns at once in a grid that overlaps nothing.
__device__ inline void wait_for_previous_grid() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

struct Grid {
  unsigned blocks, threads;
  size_t shared_bytes;
  bool overlaps_previous;
};

template <class Argument>
void launch_grid(void (*kernel)(Argument), const Grid& grid, cudaStream_t stream, const Argument& argument) {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = grid.overlaps_previous ? 1 : 0;
  const cudaLaunchConfig_t config{grid.blocks, grid.threads, grid.shared_bytes, stream, &overlap, 1};
  check(cudaLaunchKernelEx(&config, kernel, argument), "launching a Hopper kernel");
}

}  // namespace attncheck::kernels::cuda::hopper
