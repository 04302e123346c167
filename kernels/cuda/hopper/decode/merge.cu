// Merges the splits of each item, in an order that depends on their number alone.
#include "kernels/cuda/hopper/decode/results.cuh"
#include "kernels/cuda/hopper/decode/shares.cuh"
#include "kernels/cuda/hopper/overlap.cuh"

namespace attncheck::kernels::cuda::hopper::decode {
namespace {

constexpr int kMergeThreads = 128;

__device__ Merge fixed_merge(const Launch& launch, unsigned index) {
  const Splitting& splitting = launch.splitting;
  const auto part = static_cast<int>(take_coordinate(index, splitting.merge_parts));
  const auto item = static_cast<int>(take_coordinate(index, splitting.items));
  const auto sequence = static_cast<int>(index);
  const Items items = items_of(launch, sequence, launch.tile_keys);
  const int splits = item < items.count() ? fixed_splits_of(splitting, items, launch.tile_keys).count : 0;
  return {items.rows_of(item), first_fixed_slot(splitting, sequence, item), splits, part,
          splitting.merge_parts};
}

__device__ int floor_log2(int value) { return 31 - __clz(value); }

__device__ Partial of_lane(const Partial& own, int distance) {
  const auto fetch = [&](float value) { return __shfl_xor_sync(kAllLanes, value, distance); };
  Partial other{fetch(own.reference), fetch(own.total)};
  for (int i = 0; i < kVectorChannels; ++i) other.sums.channels[i] = fetch(own.sums[i]);
  return other;
}

// Neighbouring lanes share one vector of a row, and take its splits in turn, several loads at a time.
__device__ Partial merge_vector(const Launch& launch, int first_slot, int splits, PartialPlace place,
                                int lanes) {
  constexpr int kLoads = 4;
  Partial merged;
#pragma unroll 1
  for (int first = lane_index() & (lanes - 1); first < splits; first += kLoads * lanes) {
    Partial parts[kLoads + 1];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      place.slot = slot_of(launch.splitting, first_slot, first + i * lanes);
      if (first + i * lanes < splits) parts[i] = place.load(launch);
    }
    parts[kLoads] = merged;
    merged = combined(parts);
  }
#pragma unroll 1
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    merged = combined({merged, of_lane(merged, distance)});
  return merged;
}

__global__ void __launch_bounds__(kMergeThreads) merge_kernel(const __grid_constant__ Launch launch) {
  unsigned index = blockIdx.x;
  const auto kv_head = static_cast<int>(take_coordinate(index, launch.kv_heads));
  const float v_scale = scale_of(launch.v_scales, kv_head);
  Merge merge = launch.splitting.fixed ? fixed_merge(launch, index) : Merge{};
  wait_for_previous_grid();
  if (!launch.splitting.fixed) merge = launch.splitting.merges[index];
  if (merge.splits < 2) return;

  // A task is a row, a vector and a lane. Idle lanes stay for the shuffles.
  const int lane_bits = floor_log2(min(merge.splits / 2, kWarpSize));
  const int row_shift = lane_bits + floor_log2(launch.head_dim / kVectorChannels);
  for (int task = merge.part * kMergeThreads + static_cast<int>(threadIdx.x);
       (task - lane_index()) >> row_shift < merge.rows.count; task += merge.parts * kMergeThreads) {
    const int row = task >> row_shift;
    const int channel = (task >> lane_bits) * kVectorChannels & (launch.head_dim - 1);
    const bool busy = row < merge.rows.count && channel < launch.out.shape[3];
    const Partial whole = merge_vector(launch, merge.first_slot, busy ? merge.splits : 0,
                                       {0, kv_head, row, channel}, 1 << lane_bits);
    if (busy && (task & ((1 << lane_bits) - 1)) == 0)
      store_result(launch, query_at(launch, kv_head, merge.rows, row), channel, whole, v_scale);
  }
}

}  // namespace

void launch_merge(const Launch& launch, cudaStream_t stream) {
  const Splitting& splitting = launch.splitting;
  const int64_t merges =
      splitting.fixed ? splitting.slots / splitting.most_splits * splitting.merge_parts : splitting.slots;
  launch_grid(merge_kernel, {grid_of(merges * launch.kv_heads), kMergeThreads, 0, true}, stream, launch);
}

}  // namespace attncheck::kernels::cuda::hopper::decode
