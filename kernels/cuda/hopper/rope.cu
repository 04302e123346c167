// Vectorised RoPE: a thread rotates eight pairs, and every access is 16 bytes wide.
#include <limits>
#include <type_traits>

#include "kernels/cuda/common/rotation.cuh"
#include "kernels/cuda/common/runtime.hpp"
#include "kernels/cuda/hopper/hopper.hpp"
#include "kernels/cuda/hopper/layouts.hpp"
#include "kernels/cuda/hopper/overlap.cuh"
#include "kernels/cuda/hopper/vectors.cuh"

namespace attncheck::kernels::cuda::hopper {
namespace {

constexpr int kThreads = 128;

template <class Element, class Table, bool kInterleaved>
__global__ void __launch_bounds__(kThreads) rope_kernel(const __grid_constant__ attncheck_rope call) {
  constexpr uint32_t kDtype = std::is_same_v<Element, __half> ? ATTNCHECK_FP16 : ATTNCHECK_BF16;
  const auto pairs = static_cast<unsigned>(call.cos.shape[3]);
  unsigned batch = blockIdx.x * kThreads + threadIdx.x;
  const unsigned pair = take_coordinate(batch, pairs / kVectorChannels) * kVectorChannels;
  const unsigned head = take_coordinate(batch, call.x.shape[1]);
  const unsigned token = take_coordinate(batch, call.x.shape[2]);
  if (batch >= call.x.shape[0]) return;

  const auto row_of = [&](const attncheck_tensor& tensor) { return offset_of(tensor, batch, head, token); };
  const unsigned starts[2] = {kInterleaved ? 2 * pair : pair,
                              kInterleaved ? 2 * pair + kVectorChannels : pair + pairs};
  // A small call is mostly launch latency, and all of the above can run under the previous kernel.
  wait_for_previous_grid();
  admit_next_grid();
  Vector<Element> x[2] = {Vector<Element>::load(call.x, row_of(call.x) + starts[0]),
                          Vector<Element>::load(call.x, row_of(call.x) + starts[1])};
  const auto cos = Vector<Table>::load(call.cos, row_of(call.cos) + pair);
  const auto sin = Vector<Table>::load(call.sin, row_of(call.sin) + pair);

  const auto channel = [&](int index) -> Element& {
    return x[index / kVectorChannels].channels[index % kVectorChannels];
  };
#pragma unroll
  for (int i = 0; i < kVectorChannels; ++i) {
    Element& first = channel(kInterleaved ? 2 * i : i);
    Element& second = channel(kInterleaved ? 2 * i + 1 : i + kVectorChannels);
    auto a = static_cast<float>(first);
    auto b = static_cast<float>(second);
    rotate(a, b, cos[i], sin[i], call.rounding, kDtype);
    first = static_cast<Element>(a);
    second = static_cast<Element>(b);
  }
  x[0].store(call.out, row_of(call.out) + starts[0]);
  x[1].store(call.out, row_of(call.out) + starts[1]);
}

using RopeKernelPointer = void (*)(attncheck_rope);

template <class Element, class Table>
RopeKernelPointer kernel_for_pairing(const attncheck_rope& call) {
  return call.pairing == ATTNCHECK_PAIRING_INTERLEAVED ? rope_kernel<Element, Table, true>
                                                       : rope_kernel<Element, Table, false>;
}

template <class Element>
RopeKernelPointer kernel_for_tables(const attncheck_rope& call) {
  if (call.cos.dtype == ATTNCHECK_BF16) return kernel_for_pairing<Element, __nv_bfloat16>(call);
  if (call.cos.dtype == ATTNCHECK_FP16) return kernel_for_pairing<Element, __half>(call);
  return kernel_for_pairing<Element, float>(call);
}

int64_t thread_count(const attncheck_rope& call) { return element_count(call.cos) / kVectorChannels; }

}  // namespace

std::string Rope::refusal(const attncheck_rope& call) const {
  if (std::string reason = machine_refusal(); !reason.empty()) return reason;
  if (call.x.dtype == ATTNCHECK_FP32) return "x must be bf16 or fp16";
  if (call.x.shape[3] % (2 * kVectorChannels) != 0) return "the head dim must be a multiple of 16";
  if (thread_count(call) > std::numeric_limits<int32_t>::max()) return "x must have under 2^35 elements";
  for (const attncheck_tensor* tensor : {&call.x, &call.out, &call.cos, &call.sin}) {
    if (!has_vector_rows(*tensor)) return "rows must be contiguous, and start at multiples of 16 bytes";
  }
  return {};
}

void Rope::apply(const attncheck_rope& call, attncheck_context& context) const {
  if (const std::string reason = refusal(call); !reason.empty()) throw Unsupported(reason);
  report_path(context, kName);
  const RopeKernelPointer kernel = call.x.dtype == ATTNCHECK_FP16 ? kernel_for_tables<__half>(call)
                                                                  : kernel_for_tables<__nv_bfloat16>(call);
  launch_grid(kernel, {grid_of(ceil_div(thread_count(call), kThreads)), kThreads, 0, true},
              stream_of(context), call);
}

}  // namespace attncheck::kernels::cuda::hopper
