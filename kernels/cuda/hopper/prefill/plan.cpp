#include "kernels/cuda/hopper/prefill/plan.hpp"

#include <algorithm>

#include "kernels/cuda/common/runtime.hpp"
#include "kernels/cuda/hopper/layouts.hpp"

namespace attncheck::kernels::cuda::hopper::prefill {

Plan::Plan(const attncheck_attention& call, const Sequences& sequences, Arena& arena) {
  const int head_dim = padded_head_dim(static_cast<int>(std::max(call.q.shape[3], call.v.shape[3])), false);
  const Tiling tiling = usual_tiling(Pass::kForward, head_dim, Form::kRagged);
  const attncheck_tensor& q = call.q;
  // Each sequence's last tile of rows may be short.
  const int64_t row_tiles = std::min(sequences.count * ceil_div(sequences.queries.limit, tiling.rows()),
                                     q.shape[0] * q.shape[2] / tiling.rows() + sequences.count);
  const int multiprocessors = std::max(1, device_attribute(cudaDevAttrMultiProcessorCount));
  const auto blocks = static_cast<unsigned>(std::min<int64_t>(row_tiles * q.shape[1], multiprocessors));
  target_ = {Pass::kForward, head_dim, Form::kRagged, 0, blocks, nullptr};

  launch_.call = call;
  launch_.rows = {static_cast<int>(q.shape[1]), static_cast<int>(q.shape[2]), tiling.rows(), 0, {}, {}};
  launch_.columns = {static_cast<int>(call.k.shape[1]), sequences.keys.limit, tiling.columns, 0, {}, {}};
  launch_.group = launch_.rows.heads / launch_.columns.heads;
  launch_.scales_first = scales_first(call);
  auto* counters = static_cast<unsigned*>(arena.take_bytes(2 * sizeof(unsigned)));
  launch_.schedule.claimed = counters;
  launch_.ragged = {sequences, paging_of(call, tiling.columns),
                    static_cast<RowTile*>(arena.take_bytes(row_tiles * sizeof(RowTile))), counters + 1};
}

void Plan::run(cudaStream_t stream) {
  target_.stream = stream;
  launch_.resident[0] = tensor_map_of(launch_.call.q, kWarpgroupRows);
  launch_.streamed[0] = tensor_map_of(launch_.call.k, launch_.ragged.paging);
  launch_.streamed[1] = tensor_map_of(launch_.call.v, launch_.ragged.paging);
  launch_row_tiles(launch_, target_);
  launch_forward(launch_, target_);
}

}  // namespace attncheck::kernels::cuda::hopper::prefill
