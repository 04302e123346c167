// RoPE of Q and K in one launch. K's heads are counted after Q's.
#include <limits>
#include <type_traits>

#include "kernels/cuda/common/rotation.cuh"
#include "kernels/cuda/portable/elementwise.hpp"

namespace attncheck::kernels::cuda::portable {
namespace {

constexpr int kThreads = 128;
constexpr int kWidth = 8;  // channels in 16 bytes
// They share the thread's cosines and sines, and all their loads are in flight at once.
constexpr int kHeadsOfAThread = 4;

struct Job {
  attncheck_rope_qk call;
  float direction;        // of the sines
  float exponent_step;    // pair c has the frequency exp2(c * exponent_step)
  uint32_t product_type;  // that the cosine product is rounded to
};

__device__ int64_t position_of(const attncheck_rope_qk& call, int64_t batch, int64_t token) {
  return call.positions.rank > 0 ? element<int64_t>(call.positions, batch * call.q.shape[2] + token) : token;
}

__device__ int64_t table_offset(const attncheck_tensor& table, int64_t batch, int64_t position,
                                int64_t pair) {
  return batch * table.stride[0] + position * table.stride[1] + pair * table.stride[2];
}

// The sine and cosine of a number of half turns need no slow path for large angles.
__device__ void form_turn(const Job& job, int64_t position, int pair, float& cos, float& sin) {
  constexpr float kHalfTurnsInARadian = 0.318309886F;
  const float angle = static_cast<float>(position) * exp2f(static_cast<float>(pair) * job.exponent_step);
  sincospif(angle * kHalfTurnsInARadian, &sin, &cos);
}

__device__ void turn(const Job& job, float& a, float& b, float cos, float sin) {
  sin *= job.direction;
  if (job.call.rounding == ATTNCHECK_ROUNDING_EAGER) return rotate_eagerly(a, b, cos, sin, job.product_type);
  rotate(a, b, cos, sin, ATTNCHECK_ROUNDING_ORDERED, job.product_type);
}

// Any view: one thread for every two channels.
__global__ void rope_by_pairs(const __grid_constant__ Job job) {
  const attncheck_rope_qk& call = job.call;
  int64_t batch = thread_in_grid();
  const int64_t pair = take_coordinate(batch, (call.q.shape[3] + 1) / 2);
  int64_t head = take_coordinate(batch, call.q.shape[1] + call.k.shape[1]);
  const int64_t token = take_coordinate(batch, call.q.shape[2]);
  if (batch >= call.q.shape[0]) return;

  const bool is_k = head >= call.q.shape[1];
  const attncheck_tensor &in = is_k ? call.k : call.q, &out = is_k ? call.k_out : call.q_out;
  head -= is_k ? call.q.shape[1] : 0;
  const auto load = [&](int64_t channel) {
    return load_float(in, offset_of(in, batch, head, token, channel));
  };
  const auto store = [&](int64_t channel, float value) {
    store_float(out, offset_of(out, batch, head, token, channel), value);
  };
  if (2 * pair >= call.rotary_dim) {
    for (int64_t channel = 2 * pair; channel < min(2 * pair + 2, in.shape[3]) && call.in_place == 0;
         ++channel)
      store(channel, load(channel));
    return;
  }

  const int64_t position = position_of(call, batch, token);
  float cos, sin;
  if (call.theta != 0) {
    form_turn(job, position, static_cast<int>(pair), cos, sin);
  } else {
    cos = load_float(call.cos, table_offset(call.cos, batch, position, pair));
    sin = load_float(call.sin, table_offset(call.sin, batch, position, pair));
  }
  const bool interleaved = call.pairing == ATTNCHECK_PAIRING_INTERLEAVED;
  const int64_t first = interleaved ? 2 * pair : pair,
                second = first + (interleaved ? 1 : call.rotary_dim / 2);
  float a = load(first), b = load(second);
  turn(job, a, b, cos, sin);
  store(first, a);
  store(second, b);
}

template <class Element>
struct alignas(16) Eight {
  Element values[kWidth];
};

__device__ void load_table(const attncheck_tensor& table, int64_t offset, float (&values)[kWidth]) {
  with_element_type(table.dtype, [&]<class Table>() {
    const auto eight = reinterpret_cast<const Eight<Table>&>(element<Table>(table, offset));
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = static_cast<float>(eight.values[i]);
  });
}

// Rows of whole vectors: one thread for sixteen channels of a few heads, moved 16 bytes at a time.
template <class Element, bool kInterleaved, uint32_t kRounding>
__global__ void __launch_bounds__(kThreads) rope_by_vectors(const __grid_constant__ Job job) {
  constexpr uint32_t kDtype = std::is_same_v<Element, __half> ? ATTNCHECK_FP16 : ATTNCHECK_BF16;
  const attncheck_rope_qk& call = job.call;
  const auto q_heads = static_cast<unsigned>(call.q.shape[1]),
             heads = q_heads + static_cast<unsigned>(call.k.shape[1]);
  const auto pairs = static_cast<unsigned>(call.rotary_dim / 2);
  const unsigned slots = (call.in_place != 0 ? pairs : static_cast<unsigned>(call.q.shape[3] / 2)) / kWidth;
  const unsigned groups = (heads + kHeadsOfAThread - 1) / kHeadsOfAThread;
  unsigned batch = blockIdx.x * kThreads + threadIdx.x;
  const unsigned pair = take_coordinate(batch, slots) * kWidth;
  const unsigned group = take_coordinate(batch, groups);
  const unsigned token = take_coordinate(batch, call.q.shape[2]);
  if (batch >= call.q.shape[0]) return;

  const bool turns = pair < pairs, adjacent = kInterleaved || !turns;
  const unsigned starts[2] = {adjacent ? 2 * pair : pair, adjacent ? 2 * pair + kWidth : pair + pairs};
  const auto row_of = [&](const attncheck_tensor& q, const attncheck_tensor& k, unsigned head) {
    return head < q_heads ? &element<Element>(q, offset_of(q, batch, head, token))
                          : &element<Element>(k, offset_of(k, batch, head - q_heads, token));
  };
  const int64_t position = position_of(call, batch, token);
  uint4 words[kHeadsOfAThread][2];
#pragma unroll
  for (unsigned n = 0, head = group; n < kHeadsOfAThread; ++n, head += groups) {
    for (int half = 0; half < 2 && head < heads; ++half)
      words[n][half] = *reinterpret_cast<const uint4*>(row_of(call.q, call.k, head) + starts[half]);
  }

  float cos[kWidth] = {}, sin[kWidth] = {};
  if (turns && call.theta != 0) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) form_turn(job, position, static_cast<int>(pair) + i, cos[i], sin[i]);
  } else if (turns) {
    load_table(call.cos, table_offset(call.cos, batch, position, pair), cos);
    load_table(call.sin, table_offset(call.sin, batch, position, pair), sin);
  }

#pragma unroll
  for (unsigned n = 0, head = group; n < kHeadsOfAThread; ++n, head += groups) {
    if (head >= heads) break;
    Element* const x = reinterpret_cast<Element*>(words[n]);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (!turns) break;
      Element &first = x[kInterleaved ? 2 * i : i], &second = x[kInterleaved ? 2 * i + 1 : i + kWidth];
      auto a = static_cast<float>(first), b = static_cast<float>(second);
      if constexpr (kRounding == ATTNCHECK_ROUNDING_SINGLE) {
        rotate(a, b, cos[i], job.direction * sin[i], kRounding, kDtype);
      } else {
        turn(job, a, b, cos[i], sin[i]);
      }
      first = static_cast<Element>(a);
      second = static_cast<Element>(b);
    }
    for (int half = 0; half < 2; ++half)
      *reinterpret_cast<uint4*>(row_of(call.q_out, call.k_out, head) + starts[half]) = words[n][half];
  }
}

bool has_vectors(const attncheck_tensor& tensor) {
  if (!present(tensor)) return true;
  auto bytes = reinterpret_cast<uintptr_t>(tensor.data);
  for (int axis = 0; axis + 1 < tensor.rank; ++axis)
    bytes |= static_cast<uintptr_t>(tensor.stride[axis] * element_bytes(tensor.dtype));
  return tensor.stride[tensor.rank - 1] == 1 && bytes % sizeof(uint4) == 0;
}

using Kernel = void (*)(Job);

template <class Element, bool kInterleaved>
Kernel vector_kernel(const Job& job) {
  // One rounding is the usual case, and needs no choice for each element.
  const bool rounds_once =
      job.call.rounding == ATTNCHECK_ROUNDING_SINGLE || job.call.rounding == ATTNCHECK_ROUNDING_ANY;
  return rounds_once ? rope_by_vectors<Element, kInterleaved, ATTNCHECK_ROUNDING_SINGLE>
                     : rope_by_vectors<Element, kInterleaved, ATTNCHECK_ROUNDING_ORDERED>;
}

template <class Element>
Kernel vector_kernel(const Job& job) {
  return job.call.pairing == ATTNCHECK_PAIRING_INTERLEAVED ? vector_kernel<Element, true>(job)
                                                           : vector_kernel<Element, false>(job);
}

void launch(const attncheck_rope_qk& call, float direction, attncheck_context& context) {
  const bool rounds_product = call.rounding == ATTNCHECK_ROUNDING_ORDERED ||
                              (call.rounding == ATTNCHECK_ROUNDING_EAGER && call.cos.dtype == call.q.dtype);
  Job job{call, direction,
          call.theta != 0
              ? static_cast<float>(-2 * std::log2(call.theta) / static_cast<double>(call.rotary_dim))
              : 0,
          rounds_product ? call.q.dtype : uint32_t{ATTNCHECK_FP32}};
  job.call.cos.stride[0] = broadcastable(call.cos).stride[0];
  job.call.sin.stride[0] = broadcastable(call.sin).stride[0];

  const int64_t tokens = call.q.shape[0] * call.q.shape[2], heads = call.q.shape[1] + call.k.shape[1],
                channels = call.q.shape[3];
  const int64_t threads = tokens * ceil_div(heads, kHeadsOfAThread) *
                          ((call.in_place != 0 ? call.rotary_dim : channels) / (2 * kWidth));
  bool by_vectors = call.q.dtype != ATTNCHECK_FP32 && (channels | call.rotary_dim) % (2 * kWidth) == 0 &&
                    threads <= std::numeric_limits<int32_t>::max();
  for (const attncheck_tensor* tensor : {&call.q, &call.k, &call.q_out, &call.k_out, &call.cos, &call.sin})
    by_vectors = by_vectors && has_vectors(*tensor);
  report_path(context, by_vectors ? "vectors" : "pairs");
  const Kernel kernel = !by_vectors                      ? rope_by_pairs
                        : call.q.dtype == ATTNCHECK_FP16 ? vector_kernel<__half>(job)
                                                         : vector_kernel<__nv_bfloat16>(job);
  const unsigned blocks =
      grid_of(ceil_div(by_vectors ? threads : tokens * heads * ceil_div(channels, 2), kThreads));
  kernel<<<blocks, kThreads, 0, stream_of(context)>>>(job);
  check_launch("RoPE of Q and K");
}

}  // namespace

void RopeQk::forward(const attncheck_rope_qk& call, attncheck_context& context) const {
  launch(call, 1, context);
}

void RopeQk::backward(const attncheck_rope_qk& call, attncheck_context& context) const {
  attncheck_rope_qk gradients = call;
  gradients.q = call.dq_out;
  gradients.k = call.dk_out;
  gradients.q_out = call.dq;
  gradients.k_out = call.dk;
  launch(gradients, -1, context);
}

}  // namespace attncheck::kernels::cuda::portable
