// After the fused pass: scales the float32 sums of dQ, and rounds them. A block takes 64 queries.
#include "kernels/cuda/common/runtime.hpp"
#include "kernels/cuda/hopper/fragments.cuh"
#include "kernels/cuda/hopper/launch.hpp"

namespace attncheck::kernels::cuda::hopper {
namespace {

template <class Element, int kHeadDim>
__global__ void __launch_bounds__(kWarpgroupThreads)
    dq_rounding_kernel(const attncheck_tensor dq, const DqSums sums, const Axis queries, float scale) {
  // From the end, where the sums may still be in L2.
  const unsigned block = gridDim.x - 1 - blockIdx.x;
  const int tile_blocks = queries.tile / kWarpgroupRows;
  unsigned batch = block;
  const auto first_query =
      static_cast<int>(take_coordinate(batch, queries.tiles * tile_blocks)) * kWarpgroupRows;
  const auto head = static_cast<int>(take_coordinate(batch, queries.heads));

  Accumulator<kHeadDim> sum;
  sum.clear();
  if (sums.turns[block / tile_blocks] != 0)  // otherwise no key sees these queries
    sum.load_interleaved(sums.tiles + int64_t{block} * (kWarpgroupRows * kHeadDim / 4) + threadIdx.x);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const Row row{static_cast<int>(batch), head,
                  first_query + row_of_thread(static_cast<int>(threadIdx.x), r)};
    store_row<Element>(sum, r, scale, dq, row);
  }
}

template <class Element>
auto kernel_for(int head_dim) {
  if (head_dim == 64) return dq_rounding_kernel<Element, 64>;
  return head_dim == 96 ? dq_rounding_kernel<Element, 96> : dq_rounding_kernel<Element, 128>;
}

}  // namespace

void launch_dq_rounding(const Launch& launch, const Target& target) {
  const attncheck_tensor& dq = launch.call.dq;
  const Axis& queries = launch.columns;
  const auto kernel = dq.dtype == ATTNCHECK_FP16 ? kernel_for<__half>(target.head_dim)
                                                 : kernel_for<__nv_bfloat16>(target.head_dim);
  const unsigned blocks =
      grid_of(dq.shape[0] * queries.heads * queries.tiles * (queries.tile / kWarpgroupRows));
  kernel<<<blocks, kWarpgroupThreads, 0, target.stream>>>(dq, launch.dq_sums, queries, launch.call.scale);
  check_launch("rounding dQ");
}

}  // namespace attncheck::kernels::cuda::hopper
