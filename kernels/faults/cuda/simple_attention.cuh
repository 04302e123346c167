// The plainest CUDA attention that is right: a block for each token, and a thread for each channel.
// The block walks the other axis in chunks. Each thread scores one token of the chunk, and then sums the
// chunk's rows in its own channel. A planted fault overrides one member of Steps.
#pragma once

#include <algorithm>

#include "kernels/cuda/common/pairs.cuh"
#include "kernels/cuda/common/runtime.hpp"

namespace attncheck::kernels::cuda::simple {

constexpr int kMaxThreads = 1024;

struct Steps {
  static unsigned threads(int64_t channels) { return static_cast<unsigned>(round_up(channels, kWarpSize)); }
  // gridDim.y ends at 65,535, and each block loops over the heads beyond.
  static unsigned grid_height(int64_t heads) {
    return static_cast<unsigned>(std::min<int64_t>(heads, 65535));
  }
  static cudaStream_t stream(const attncheck_context& context) { return stream_of(context); }

  __device__ static int64_t row_offset(const attncheck_tensor& tensor, int64_t batch, int64_t head,
                                       int64_t row) {
    return offset_of(tensor, batch, head, row);
  }
  __device__ static void publish_chunk() { __syncthreads(); }
  __device__ static int rows_to_sum(int rows_in_chunk) { return rows_in_chunk; }
};

// One token of one head.
template <class S>
struct Row {
  const attncheck_tensor& tensor;
  int64_t batch, head, token;

  __device__ float at(int64_t channel, int tokens_on = 0) const {
    return load_float(tensor,
                      S::row_offset(tensor, batch, head, token + tokens_on) + channel * tensor.stride[3]);
  }

  __device__ float dot(const Row& other) const {
    float sum = 0.0F;
    for (int64_t channel = 0; channel < tensor.shape[3]; ++channel) sum += at(channel) * other.at(channel);
    return sum;
  }

  __device__ bool has_own_channel() const { return threadIdx.x < tensor.shape[3]; }

  __device__ void store_own_channel(float value) const {
    if (!has_own_channel()) return;
    store_float(tensor, S::row_offset(tensor, batch, head, token) + threadIdx.x * tensor.stride[3], value);
  }

  // The weighted sum of the chunk that starts here, in this thread's channel. Every thread brings the
  // weight of its own token, which is 0 past the end.
  __device__ float weighted_sum(float weight) const {
    __shared__ float weights[kMaxThreads];
    weights[threadIdx.x] = round_to(tensor.dtype, weight);
    S::publish_chunk();
    const int rows = S::rows_to_sum(static_cast<int>(min(int64_t{blockDim.x}, tensor.shape[2] - token)));
    float sum = 0.0F;
    for (int row = 0; has_own_channel() && row < rows; ++row) sum += weights[row] * at(threadIdx.x, row);
    __syncthreads();
    return sum;
  }
};

template <class S>
__device__ Score score_or_hidden(const attncheck_attention& call, const Pair& pair) {
  if (!is_visible(call, pair)) return {-INFINITY, 0.0F};
  const Row<S> q{call.q, pair.batch, pair.head, pair.query};
  return score_of(call, pair, q.dot({call.k, pair.batch, pair.head / heads_per_kv_head(call), pair.key}));
}

struct PairGradient {
  float p, d_score;
};

template <class S>
__device__ PairGradient gradient_of(const attncheck_attention& call, const Pair& pair) {
  const Score score = score_or_hidden<S>(call, pair);
  if (score.value == -INFINITY) return {0.0F, 0.0F};
  const float p = weight_of(score.value, element<float>(call.lse, row_of(call, pair)));
  const Row<S> d_out{call.d_out, pair.batch, pair.head, pair.query};
  const float d_p = d_out.dot({call.v, pair.batch, pair.head / heads_per_kv_head(call), pair.key});
  const float delta = d_out.dot({call.out, pair.batch, pair.head, pair.query});
  return {p, p * (d_p - delta) * score.cap_slope};
}

// Calls body(batch, head, token) for each token of `tensor` that falls to this block.
template <class Body>
__device__ void for_own_tokens(const attncheck_tensor& tensor, const Body& body) {
  for (int64_t index = blockIdx.y; index < tensor.shape[0] * tensor.shape[1]; index += gridDim.y) {
    body(index / tensor.shape[1], index % tensor.shape[1], int64_t{blockIdx.x});
  }
}

template <class S>
__global__ void __launch_bounds__(kMaxThreads)
    forward_kernel(const __grid_constant__ attncheck_attention call) {
  __shared__ float scores[kMaxThreads];
  for_own_tokens(call.q, [&](int64_t batch, int64_t head, int64_t query) {
    float row_max = -INFINITY;
    float row_sum = 0.0F;
    float out = 0.0F;
    for (int64_t first = 0; first < call.k.shape[2]; first += blockDim.x) {
      scores[threadIdx.x] = score_or_hidden<S>(call, {batch, head, query, first + threadIdx.x}).value;
      S::publish_chunk();
      const int keys = static_cast<int>(min(int64_t{blockDim.x}, call.k.shape[2] - first));
      float new_max = row_max;
      for (int key = 0; key < keys; ++key) new_max = fmaxf(new_max, scores[key]);
      float chunk_sum = 0.0F;
      for (int key = 0; key < keys; ++key) chunk_sum += weight_of(scores[key], new_max);

      const float shrink = weight_of(row_max, new_max);
      const Row<S> v{call.v, batch, head / heads_per_kv_head(call), first};
      out = out * shrink + v.weighted_sum(weight_of(scores[threadIdx.x], new_max));
      row_sum = row_sum * shrink + chunk_sum;
      row_max = new_max;
    }
    Row<S>{call.out, batch, head, query}.store_own_channel(row_sum == 0.0F ? 0.0F : out / row_sum);
    if (call.lse.rank > 0 && threadIdx.x == 0) {
      element<float>(call.lse, row_of(call, {batch, head, query, 0})) = row_max + logf(row_sum);
    }
  });
}

template <class S>
__global__ void __launch_bounds__(kMaxThreads) dq_kernel(const __grid_constant__ attncheck_attention call) {
  for_own_tokens(call.q, [&](int64_t batch, int64_t head, int64_t query) {
    float dq = 0.0F;
    for (int64_t first = 0; first < call.k.shape[2]; first += blockDim.x) {
      const PairGradient own = gradient_of<S>(call, {batch, head, query, first + threadIdx.x});
      dq += Row<S>{call.k, batch, head / heads_per_kv_head(call), first}.weighted_sum(own.d_score);
    }
    Row<S>{call.dq, batch, head, query}.store_own_channel(call.scale * dq);
  });
}

template <class S>
__global__ void __launch_bounds__(kMaxThreads)
    dk_dv_kernel(const __grid_constant__ attncheck_attention call) {
  const int64_t group = heads_per_kv_head(call);
  for_own_tokens(call.k, [&](int64_t batch, int64_t kv_head, int64_t key) {
    float dk = 0.0F;
    float dv = 0.0F;
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      for (int64_t first = 0; first < call.q.shape[2]; first += blockDim.x) {
        const PairGradient own = gradient_of<S>(call, {batch, head, first + threadIdx.x, key});
        dk += Row<S>{call.q, batch, head, first}.weighted_sum(own.d_score);
        dv += Row<S>{call.d_out, batch, head, first}.weighted_sum(own.p);
      }
    }
    Row<S>{call.dk, batch, kv_head, key}.store_own_channel(call.scale * dk);
    Row<S>{call.dv, batch, kv_head, key}.store_own_channel(dv);
  });
}

template <class S>
class Attention : public AttentionKernel {
 public:
  void forward(const attncheck_attention& call, attncheck_context& context) const override {
    launch(forward_kernel<S>, call.q, call, context);
  }

  void backward(const attncheck_attention& call, attncheck_context& context) const override {
    launch(dq_kernel<S>, call.q, call, context);
    launch(dk_dv_kernel<S>, call.k, call, context);
  }

 private:
  static void launch(void (*kernel)(attncheck_attention), const attncheck_tensor& tokens,
                     const attncheck_attention& call, const attncheck_context& context) {
    const dim3 grid(grid_of(tokens.shape[2]), S::grid_height(tokens.shape[0] * tokens.shape[1]));
    const unsigned threads = S::threads(std::max(call.q.shape[3], call.v.shape[3]));
    kernel<<<grid, threads, 0, S::stream(context)>>>(with_broadcast_strides(call));
    check_launch("launching attention");
  }
};

}  // namespace attncheck::kernels::cuda::simple
