// The frame of every pass: a persistent block whose first warp produces and whose later warpgroups consume.
// In the fused pass, the next two warps add the shares of dQ. In the ragged form, three warps produce.
#pragma once

#include "kernels/cuda/hopper/dq_sums.cuh"
#include "kernels/cuda/hopper/overlap.cuh"
#include "kernels/cuda/hopper/prefill/producer.cuh"
#include "kernels/cuda/hopper/producer.cuh"

namespace attncheck::kernels::cuda::hopper {

template <class C, template <class> class Computation>
__global__ void __launch_bounds__(C::kThreads, C::kBlocks)
    pass_kernel(const __grid_constant__ Launch launch) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Shared<C>& shared = *reinterpret_cast<Shared<C>*>(memory);
  if (threadIdx.x == 0) shared.init_barriers();
  __syncthreads();
  admit_next_grid();

  const int warp = warp_uniform(static_cast<int>(threadIdx.x / kWarpSize));
  const int warpgroup = warp / (kWarpgroupThreads / kWarpSize);
  if (warpgroup == 0) {
    shrink_registers<C::kProducerRegisters>();
    if constexpr (C::kRagged) {
      if (warp == 0) prefill::Producer<C>(launch, shared).lead();
      if (warp == 1 || warp == 2) prefill::Producer<C>(launch, shared).follow(warp - 1);
    } else if (warp == 0) {
      Producer<C>(launch, shared).run();
      // Later work on the stream waits for this grid alone, so this grid must outlast the one it overlaps.
      wait_for_previous_grid();
    } else if constexpr (C::kFused) {
      if (warp <= kDqBuffers && elect_one()) add_dq_shares(launch, shared, warp - 1);
    }
  } else {
    grow_registers<C::kConsumerRegisters>();
    Computation<C>(launch, shared, warpgroup - 1).run();
  }
}

template <class C, template <class> class Computation>
void launch_pass(const Launch& launch, const Target& target) {
  constexpr size_t kSharedLimit = size_t{228} * 1024;
  constexpr size_t kReservedForEachBlock = 1024;
  static_assert(C::kBlocks * (sizeof(Shared<C>) + kReservedForEachBlock) <= kSharedLimit);
  const auto kernel = pass_kernel<C, Computation>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared<C>)),
        "reserving shared memory");
  // dK and dV follow dQ and read nothing of it, so they start on each multiprocessor as it comes free.
  constexpr bool kFollowsDq = !C::kRowsAreQueries && !C::kFused;
  launch_grid(kernel, {target.blocks, C::kThreads, sizeof(Shared<C>), kFollowsDq || C::kRagged},
              target.stream, launch);
}

// Configurations that give a pass the same tiling share its compiled kernel.
template <template <class> class Computation, class Element, Pass kPass, int kHeadDim, Form kForm,
          int kConfig = 0>
void launch_config(const Launch& launch, const Target& target) {
  if (target.config == kConfig) {
    constexpr Tiling kTiling = tiling_of(kPass, kHeadDim, kForm, kConfig);
    launch_pass<Config<Element, kPass, kHeadDim, kForm, kTiling.warpgroups, kTiling.columns, kTiling.stages>,
                Computation>(launch, target);
  } else if constexpr (kConfig + 1 < kConfigCount) {
    launch_config<Computation, Element, kPass, kHeadDim, kForm, kConfig + 1>(launch, target);
  }
}

// Does nothing unless the target has this form.
template <template <class> class Computation, class Element, Pass kPass, int kHeadDim, Form kForm>
void launch_form(const Launch& launch, const Target& target) {
  if constexpr (has_form(kPass, kHeadDim, kForm)) {
    if (target.form == kForm) launch_config<Computation, Element, kPass, kHeadDim, kForm>(launch, target);
  }
}

// Launches the kernel for the call's type, features and configuration.
template <template <class> class Computation, Pass kPass, int kHeadDim>
void launch_variant(const Launch& launch, const Target& target) {
  const auto launch_as = [&]<class Element>() {
    launch_form<Computation, Element, kPass, kHeadDim, Form::kPlain>(launch, target);
    launch_form<Computation, Element, kPass, kHeadDim, Form::kTall>(launch, target);
    launch_form<Computation, Element, kPass, kHeadDim, Form::kGeneral>(launch, target);
    launch_form<Computation, Element, kPass, kHeadDim, Form::kRagged>(launch, target);
  };
  if (launch.call.q.dtype == ATTNCHECK_FP16) return launch_as.template operator()<__half>();
  launch_as.template operator()<__nv_bfloat16>();
}

// Calls body<kHeadDim>() for a compiled head dim.
template <class Body>
void with_head_dim(int head_dim, const Body& body) {
  if (head_dim == 64) return body.template operator()<64>();
  if (head_dim == 96) return body.template operator()<96>();
  if (head_dim == 128) return body.template operator()<128>();
  if (head_dim == 192) return body.template operator()<192>();
  body.template operator()<256>();
}

}  // namespace attncheck::kernels::cuda::hopper
