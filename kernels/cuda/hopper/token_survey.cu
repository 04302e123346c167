// Before a general pass: pads each axis's positions and segment ids to whole tiles, and notes each tile's
// extent.
#include <algorithm>
#include <climits>

#include "kernels/cuda/common/pairs.cuh"
#include "kernels/cuda/common/runtime.hpp"
#include "kernels/cuda/hopper/launch.hpp"

namespace attncheck::kernels::cuda::hopper {
namespace {

constexpr int kThreads = 128;

struct Source {
  Axis axis;
  attncheck_tensor positions, segments;
};

struct Survey {
  Source sources[2];
  int batches;
};

// One warp for each tile.
__global__ void survey_kernel(const __grid_constant__ Survey survey) {
  const auto& [axis, positions, segments] = survey.sources[blockIdx.y];
  const int64_t surveyed = thread_in_grid() / kWarpSize;
  int64_t batch = surveyed;
  const int64_t first = take_coordinate(batch, axis.tiles) * axis.tile;
  if (batch >= survey.batches) return;

  Extent own{INT_MAX, -1, INT_MAX, INT_MIN, false};
  for (int slot = static_cast<int>(threadIdx.x % kWarpSize); slot < axis.tile; slot += kWarpSize) {
    Token token{static_cast<int>(position_of(positions, batch, first + slot, axis.length)), 0};
    if (token.position >= 0) {
      token.segment = segment_of(segments, batch, first + slot);
      own = {min(own.min_position, token.position), max(own.max_position, token.position),
             min(own.min_segment, token.segment), max(own.max_segment, token.segment), own.has_padding};
    } else if (first + slot < axis.length) {
      own.has_padding = true;
    }
    axis.tokens[surveyed * axis.tile + slot] = token;
  }
  const Extent whole{
      __reduce_min_sync(kAllLanes, own.min_position), __reduce_max_sync(kAllLanes, own.max_position),
      __reduce_min_sync(kAllLanes, own.min_segment), __reduce_max_sync(kAllLanes, own.max_segment),
      __any_sync(kAllLanes, own.has_padding) != 0};
  if (threadIdx.x % kWarpSize == 0) axis.extents[surveyed] = whole;
}

}  // namespace

void launch_token_survey(const Launch& launch, const Target& target) {
  const attncheck_attention& call = launch.call;
  const bool by_query = rows_are_queries(target.pass);
  const Survey survey{{{by_query ? launch.rows : launch.columns, call.q_positions, call.q_segments},
                       {by_query ? launch.columns : launch.rows, call.kv_positions, call.kv_segments}},
                      launch.token_batches};
  const int64_t warps = int64_t{launch.token_batches} * std::max(launch.rows.tiles, launch.columns.tiles);
  const dim3 grid(grid_of(ceil_div(warps, kThreads / kWarpSize)), 2);
  survey_kernel<<<grid, kThreads, 0, target.stream>>>(survey);
  check_launch("surveying tokens");
}

}  // namespace attncheck::kernels::cuda::hopper
