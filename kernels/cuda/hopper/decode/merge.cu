// Merges the splits of each query, in a fixed order. Lanes without a split change no bit, so the result does
// not depend on how many splits the batch's other sequences have.
#include <algorithm>
#include <bit>

#include "kernels/cuda/hopper/decode/splits.cuh"
#include "kernels/cuda/hopper/overlap.cuh"
#include "kernels/cuda/hopper/vectors.cuh"

namespace attncheck::kernels::cuda::hopper::decode {
namespace {

constexpr int kThreads = 128;

// Neighbouring lanes share one vector of a query's output, and take its splits in turn.
struct Merge {
  Launch launch;
  int lanes;    // a power of two
  int vectors;  // in a row
};

// Over some of a query's keys, with weights exp(scale * (score - reference)).
struct Partial {
  float reference = -INFINITY;
  float total = 0.0F;
  Vector<float> sums{};

  __device__ void absorb(const Partial& other, float scale) {
    const float highest = fmaxf(reference, other.reference);
    const float base = highest == -INFINITY ? 0.0F : highest;
    const float own_weight = fast_exp2((reference - base) * (scale * kLog2E));
    const float other_weight = fast_exp2((other.reference - base) * (scale * kLog2E));
    reference = highest;
    total = fmaf(own_weight, total, other_weight * other.total);
    for (int i = 0; i < kVectorChannels; ++i)
      sums.channels[i] = fmaf(own_weight, sums[i], other_weight * other.sums[i]);
  }

  __device__ Partial of_lane(int distance) const {
    const auto fetch = [&](float value) { return __shfl_xor_sync(kAllLanes, value, distance); };
    Partial other{fetch(reference), fetch(total)};
    for (int i = 0; i < kVectorChannels; ++i) other.sums.channels[i] = fetch(sums[i]);
    return other;
  }
};

template <class Element>
__global__ void __launch_bounds__(kThreads) merge_kernel(const __grid_constant__ Merge merge) {
  const Launch& launch = merge.launch;
  const attncheck_attention& call = launch.call;
  int64_t batch = thread_in_grid();
  const auto lane = static_cast<int>(take_coordinate(batch, merge.lanes));
  const auto channel = static_cast<int>(take_coordinate(batch, merge.vectors)) * kVectorChannels;
  const auto token = static_cast<int>(take_coordinate(batch, call.q.shape[2]));
  const auto head = static_cast<int>(take_coordinate(batch, call.q.shape[1]));
  const Row row{static_cast<int>(batch), head, token};
  // A sequence of one split has its result already. Idle lanes stay for the shuffles.
  int splits = batch < call.q.shape[0] ? sequence_at(launch, row.batch).splits : 0;
  if (splits == 1) splits = 0;
  wait_for_previous_grid();

  Partial merged;
#pragma unroll 1
  for (int split = lane; split < splits; split += merge.lanes) {
    const Row row_of_split = partial_row(launch, split, row);
    const float2 totals = partial_totals(launch, row_of_split);
    const int64_t offset = offset_of(launch.partial_sums, row_of_split.batch, head, token, channel);
    merged.absorb({totals.x, totals.y, Vector<float>::load(launch.partial_sums, offset)}, call.scale);
  }
#pragma unroll 1
  for (int distance = merge.lanes / 2; distance > 0; distance /= 2)
    merged.absorb(merged.of_lane(distance), call.scale);

  if (splits == 0 || lane != 0) return;
  const float normaliser = merged.total == 0.0F ? 0.0F : __fdividef(1.0F, merged.total);
  Vector<Element> out;
  for (int i = 0; i < kVectorChannels; ++i)
    out.channels[i] = static_cast<Element>(merged.sums[i] * normaliser);
  out.store(call.out, offset_of(call.out, row.batch, head, token, channel));
  if (channel == 0) store_lse(call, row, fmaf(merged.reference, call.scale, __logf(merged.total)));
}

}  // namespace

void launch_merge(const Launch& launch, cudaStream_t stream) {
  const attncheck_tensor& out = launch.call.out;
  const Merge merge{launch, std::min<int>(kWarpSize, std::bit_ceil<unsigned>(launch.splits)),
                    static_cast<int>(ceil_div(out.shape[3], kVectorChannels))};
  const int64_t threads = out.shape[0] * out.shape[1] * out.shape[2] * merge.vectors * merge.lanes;
  const auto kernel = out.dtype == ATTNCHECK_FP16 ? merge_kernel<__half> : merge_kernel<__nv_bfloat16>;
  launch_grid(kernel, {grid_of(ceil_div(threads, kThreads)), kThreads, 0, true}, stream, merge);
}

}  // namespace attncheck::kernels::cuda::hopper::decode
