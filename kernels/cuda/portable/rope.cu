// Portable RoPE: one thread for each pair of channels.
#include "kernels/cuda/common/rotation.cuh"
#include "kernels/cuda/common/runtime.hpp"
#include "kernels/cuda/portable/portable.hpp"

namespace attncheck::kernels::cuda::portable {
namespace {

constexpr int kThreads = 256;

__global__ void rope_kernel(const __grid_constant__ attncheck_rope call) {
  const int64_t pairs = call.cos.shape[3];
  int64_t batch = thread_in_grid();
  const int64_t pair = take_coordinate(batch, pairs);
  const int64_t head = take_coordinate(batch, call.x.shape[1]);
  const int64_t token = take_coordinate(batch, call.x.shape[2]);
  if (batch >= call.x.shape[0]) return;

  const auto at = [&](const attncheck_tensor& tensor, int64_t channel) {
    return offset_of(tensor, batch, head, token, channel);
  };
  const bool interleaved = call.pairing == ATTNCHECK_PAIRING_INTERLEAVED;
  const int64_t first = interleaved ? 2 * pair : pair;
  const int64_t second = first + (interleaved ? 1 : pairs);
  float a = load_float(call.x, at(call.x, first));
  float b = load_float(call.x, at(call.x, second));
  rotate(a, b, load_float(call.cos, at(call.cos, pair)), load_float(call.sin, at(call.sin, pair)),
         call.rounding, call.x.dtype);
  store_float(call.out, at(call.out, first), a);
  store_float(call.out, at(call.out, second), b);
}

}  // namespace

void Rope::apply(const attncheck_rope& call, attncheck_context& context) const {
  report_path(context, kName);
  rope_kernel<<<grid_of(ceil_div(element_count(call.cos), kThreads)), kThreads, 0, stream_of(context)>>>(
      call);
  check_launch("portable RoPE");
}

}  // namespace attncheck::kernels::cuda::portable
