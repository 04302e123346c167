// A program that links the CUDA kernels and calls them, with nothing of the harness.
// With Q zero, causal attention is a running mean of V, so the right results are known.
#include <cuda_bf16.h>

#include <cmath>
#include <cstdio>
#include <vector>

#include "kernels/cuda/common/runtime.hpp"
#include "kernels/cuda/fastest.hpp"

namespace {

using attncheck::kernels::cuda::check;

constexpr int kSkipped = 77;
constexpr int64_t kLength = 300;
constexpr int64_t kDim = 128;

// [1, 1, kLength, kDim], with value(token) in every channel.
template <class Value>
attncheck_tensor tensor_of(const Value& value) {
  std::vector<__nv_bfloat16> host;
  for (int64_t token = 0; token < kLength; ++token)
    host.insert(host.end(), kDim, __float2bfloat16(value(token)));
  attncheck_tensor tensor{
      nullptr, ATTNCHECK_BF16, 4, {1, 1, kLength, kDim}, {kLength * kDim, kLength * kDim, kDim, 1}};
  check(cudaMalloc(&tensor.data, host.size() * sizeof host[0]), "allocating");
  check(cudaMemcpy(tensor.data, host.data(), host.size() * sizeof host[0], cudaMemcpyHostToDevice),
        "uploading");
  return tensor;
}

template <class Value>
bool holds(const char* name, const attncheck_tensor& tensor, const Value& value) {
  std::vector<__nv_bfloat16> host(kLength * kDim);
  check(cudaMemcpy(host.data(), tensor.data, host.size() * sizeof host[0], cudaMemcpyDeviceToHost),
        "downloading");
  for (int64_t n = 0; n < kLength * kDim; ++n) {
    const float got = __bfloat162float(host[n]);
    const float expected = value(n / kDim);
    if (std::abs(got - expected) <= expected / 128) continue;  // two roundings to BF16
    std::printf("%s of token %d is %g, expected %g\n", name, static_cast<int>(n / kDim), got, expected);
    return false;
  }
  return true;
}

bool results_are_right() {
  const auto zero = [](int64_t) { return 0.0F; };
  const auto one = [](int64_t) { return 1.0F; };
  const auto odd = [](int64_t token) { return static_cast<float>(token % 2); };
  attncheck_attention call{};
  call.size = sizeof call;
  call.q = tensor_of(zero);
  call.k = tensor_of(one);
  call.v = tensor_of(odd);
  call.d_out = tensor_of(one);
  for (attncheck_tensor* output : {&call.out, &call.dq, &call.dk, &call.dv}) *output = tensor_of(one);
  call.lse = {nullptr, ATTNCHECK_FP32, 3, {1, 1, kLength}, {kLength, kLength, 1}};
  check(cudaMalloc(&call.lse.data, kLength * sizeof(float)), "allocating");
  call.scale = 1;
  call.causal = 1;
  call.window_left = call.window_right = -1;

  const attncheck::kernels::cuda::FastestAttention attention;
  attncheck_context context{};
  context.size = sizeof context;
  context.workspace_bytes = attention.workspace_bytes(call);
  check(cudaMalloc(&context.workspace, context.workspace_bytes), "allocating");
  attention.forward(call, context);
  attention.backward(call, context);
  std::printf("served by %s\n", context.path);

  const auto share_of_odd = [](int64_t query) {
    const int64_t odd_keys = (query + 1) / 2;
    return static_cast<float>(odd_keys) / static_cast<float>(query + 1);
  };
  const auto sum_of_weights = [](int64_t key) {
    float sum = 0;
    for (int64_t query = key; query < kLength; ++query) sum += 1 / static_cast<float>(query + 1);
    return sum;
  };
  return holds("out", call.out, share_of_odd) && holds("dv", call.dv, sum_of_weights) &&
         holds("dk", call.dk, zero);
}

}  // namespace

int main() try {
  attncheck::kernels::cuda::require_sm80();
  return results_are_right() ? 0 : 1;
} catch (const std::exception& error) {
  std::puts(error.what());
  return dynamic_cast<const attncheck::kernels::Unsupported*>(&error) != nullptr ? kSkipped : 1;
}
