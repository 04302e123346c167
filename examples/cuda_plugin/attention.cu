// A whole CUDA plug-in: BF16 attention with one warp for each query.
#include <attncheck/plugin.h>
#include <cuda_bf16.h>

#include <cstdio>

namespace {

constexpr int kLanes = 32, kChannelsOfALane = 4;

__device__ __nv_bfloat16* row_of(const attncheck_tensor& tensor, int64_t b, int64_t h, int64_t i) {
  return static_cast<__nv_bfloat16*>(tensor.data) + b * tensor.stride[0] + h * tensor.stride[1] +
         i * tensor.stride[2];
}

__global__ void attend(const attncheck_attention call) {
  const int64_t queries = call.q.shape[2], heads = call.q.shape[1], width = call.q.shape[3];
  const int64_t i = blockIdx.x % queries, h = blockIdx.x / queries % heads, b = blockIdx.x / queries / heads;
  const int64_t keys = call.causal != 0 ? min(call.k.shape[2], i + 1) : call.k.shape[2];
  const __nv_bfloat16* q = row_of(call.q, b, h, i);

  float highest = -INFINITY, total = 0, sums[kChannelsOfALane] = {};
  for (int64_t j = 0; j < keys; ++j) {
    const __nv_bfloat16 *k = row_of(call.k, b, h, j), *v = row_of(call.v, b, h, j);
    float dot = 0;
    for (int c = threadIdx.x; c < width; c += kLanes) dot += __bfloat162float(q[c]) * __bfloat162float(k[c]);
    for (int step = 1; step < kLanes; step *= 2) dot += __shfl_xor_sync(~0U, dot, step);

    const float score = call.scale * dot, higher = fmaxf(highest, score);
    const float weight = expf(score - higher), fade = expf(highest - higher);
    total = total * fade + weight;
    for (int c = threadIdx.x; c < width; c += kLanes)
      sums[c / kLanes] = sums[c / kLanes] * fade + weight * __bfloat162float(v[c]);
    highest = higher;
  }
  for (int c = threadIdx.x; c < width; c += kLanes)
    row_of(call.out, b, h, i)[c] = __float2bfloat16(sums[c / kLanes] / total);
}

attncheck_status forward(const attncheck_attention* call, attncheck_context* context) {
  const auto rows = static_cast<unsigned>(call->q.shape[0] * call->q.shape[1] * call->q.shape[2]);
  attend<<<rows, kLanes, 0, static_cast<cudaStream_t>(context->stream)>>>(*call);
  const cudaError_t error = cudaGetLastError();
  if (error == cudaSuccess) return ATTNCHECK_OK;
  std::snprintf(context->message, sizeof context->message, "%s", cudaGetErrorString(error));
  return ATTNCHECK_ERROR;
}

}  // namespace

const attncheck_kernel* attncheck_get_kernel(uint32_t index) {
  static const attncheck_range head_dims{1, kLanes * kChannelsOfALane, 1};
  static attncheck_attention_declaration attention{sizeof attention, forward};
  attention.features = ATTNCHECK_SCALE | ATTNCHECK_CAUSAL | ATTNCHECK_CROSS;
  attention.dtypes = ATTNCHECK_BF16;
  attention.head_dims = {&head_dims, 1};
  attention.strided_q = attention.strided_k = attention.strided_v = ATTNCHECK_STRIDED_BROADCAST;

  static attncheck_kernel kernel{sizeof kernel, ATTNCHECK_ABI_VERSION, ATTNCHECK_DEVICE_CUDA};
  kernel.name = "my-attention";
  kernel.attention = &attention;
  return index == 0 ? &kernel : nullptr;
}
