// Before the backward passes: each query's delta = rowsum(dO * O) and its LSE, padded to whole tiles.
#include "kernels/cuda/common/runtime.hpp"
#include "kernels/cuda/hopper/launch.hpp"
#include "kernels/cuda/hopper/vectors.cuh"

namespace attncheck::kernels::cuda::hopper {
namespace {

constexpr int kThreads = 256;
constexpr int kRowLanes = 8;
constexpr int kBlockRows = kThreads / kRowLanes;

template <class Element>
__global__ void statistics_kernel(const attncheck_tensor out, const attncheck_tensor d_out, const float* lse,
                                  float lse_unit, const Statistics statistics) {
  unsigned batch = blockIdx.x;
  const unsigned query =
      take_coordinate(batch, statistics.pitch / kBlockRows) * kBlockRows + threadIdx.x / kRowLanes;
  const int64_t batch_head = batch;
  const unsigned head = take_coordinate(batch, out.shape[1]);
  const bool inside = query < out.shape[2];
  const float row_lse = inside ? lse[batch_head * out.shape[2] + query] : -INFINITY;
  const int channels = inside ? static_cast<int>(out.shape[3]) : 0;

  float delta = 0.0F;
  for (int first = threadIdx.x % kRowLanes * kVectorChannels; first < channels;
       first += kRowLanes * kVectorChannels) {
    const auto o = Vector<Element>::load(out, offset_of(out, batch, head, query) + first);
    const auto d_o = Vector<Element>::load(d_out, offset_of(d_out, batch, head, query) + first);
    for (int i = 0; i < kVectorChannels; ++i) {
      if (first + i < channels) delta = fmaf(o[i], d_o[i], delta);
    }
  }
  delta = sum_over_lanes(delta, kRowLanes);
  if (threadIdx.x % kRowLanes != 0) return;
  statistics.minus_delta[batch_head * statistics.pitch + query] = -delta;
  statistics.lse[batch_head * statistics.pitch + query] =
      row_lse == -INFINITY ? INFINITY : row_lse * lse_unit;
}

}  // namespace

void launch_statistics(const Launch& launch, const Target& target) {
  static_assert(kStatisticsGranule % kBlockRows == 0);
  const attncheck_attention& call = launch.call;
  const auto kernel =
      call.q.dtype == ATTNCHECK_FP16 ? statistics_kernel<__half> : statistics_kernel<__nv_bfloat16>;
  const unsigned blocks = grid_of(call.q.shape[0] * call.q.shape[1] * launch.statistics.pitch / kBlockRows);
  kernel<<<blocks, kThreads, 0, target.stream>>>(
      call.out, call.d_out, static_cast<const float*>(call.lse.data),
      target.form == Form::kGeneral ? 1.0F : kLog2E, launch.statistics);
  check_launch("the Hopper statistics pass");
}

}  // namespace attncheck::kernels::cuda::hopper
