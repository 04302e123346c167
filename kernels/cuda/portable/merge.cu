// Merging two partial results: one warp for each row.
#include "kernels/cuda/common/elements.cuh"
#include "kernels/cuda/portable/elementwise.hpp"

namespace attncheck::kernels::cuda::portable {
namespace {

constexpr int kThreads = 256;

__global__ void merge_kernel(const __grid_constant__ attncheck_merge call) {
  int64_t token = thread_in_grid() / kWarpSize;
  const int64_t head = take_coordinate(token, call.out.shape[1]);
  if (token >= call.out.shape[2]) return;

  const int64_t row = head * call.out.shape[2] + token;
  const float lse_a = element<float>(call.lse_a, row), lse_b = element<float>(call.lse_b, row);
  const bool has_a = !isinf(lse_a), has_b = !isinf(lse_b);
  const float largest = fmaxf(has_a ? lse_a : -INFINITY, has_b ? lse_b : -INFINITY);
  const float a = has_a ? expf(lse_a - largest) : 0, b = has_b ? expf(lse_b - largest) : 0;
  if (lane_index() == 0) element<float>(call.lse, row) = largest + logf(a + b);

  // An empty side is not read, since it may hold NaN.
  const float weight_a = a / (a + b), weight_b = b / (a + b);
  for (int64_t channel = lane_index(); channel < call.out.shape[3]; channel += kWarpSize) {
    const auto at = [&](const attncheck_tensor& tensor) {
      return offset_of(tensor, 0, head, token, channel);
    };
    store_float(call.out, at(call.out),
                (has_a ? weight_a * load_float(call.out_a, at(call.out_a)) : 0) +
                    (has_b ? weight_b * load_float(call.out_b, at(call.out_b)) : 0));
  }
}

}  // namespace

void Merge::merge(const attncheck_merge& call, attncheck_context& context) const {
  const unsigned blocks = grid_of(ceil_div(element_count(call.lse) * kWarpSize, kThreads));
  merge_kernel<<<blocks, kThreads, 0, stream_of(context)>>>(call);
  check_launch("merge");
}

}  // namespace attncheck::kernels::cuda::portable
