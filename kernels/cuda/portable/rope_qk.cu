// RoPE of Q and K in one launch. K's heads are counted after Q's.
#include <limits>
#include <numbers>
#include <type_traits>

#include "kernels/cuda/common/rotation.cuh"
#include "kernels/cuda/hopper/overlap.cuh"
#include "kernels/cuda/portable/elementwise.hpp"

namespace attncheck::kernels::cuda::portable {
namespace {

constexpr int kThreads = 128;
constexpr int kWidth = 8;  // channels in 16 bytes
// They share the thread's cosines and sines, and all their loads are in flight at once.
constexpr unsigned kHeadsOfAThread = 2;

struct Job {
  attncheck_rope_qk call;
  float direction;        // of the sines
  float exponent_step;    // pair c has the frequency exp2(c * exponent_step)
  uint32_t product_type;  // that the cosine product is rounded to
  // Of the vector kernel: the threads of a head, and the groups of heads in Q, and in Q and K together.
  unsigned slots, q_groups, groups;
};

__device__ int64_t position_of(const attncheck_rope_qk& call, int64_t batch, int64_t token) {
  return call.positions.rank > 0 ? element<int64_t>(call.positions, batch * call.q.shape[2] + token) : token;
}

__device__ int64_t table_offset(const attncheck_tensor& table, int64_t batch, int64_t position,
                                int64_t pair) {
  return batch * table.stride[0] + position * table.stride[1] + pair * table.stride[2];
}

// The fast sine and cosine are accurate within half a turn of zero, so whole turns are taken off first.
__device__ void form_turn(const Job& job, float position, int pair, float& cos, float& sin) {
  constexpr float kTurn = 2 * std::numbers::pi_v<float>, kTurnsInARadian = std::numbers::inv_pi_v<float> / 2;
  const float turns = position * kTurnsInARadian * exp2f(static_cast<float>(pair) * job.exponent_step);
  __sincosf(kTurn * (turns - rintf(turns)), &sin, &cos);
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
    form_turn(job, static_cast<float>(position), static_cast<int>(pair), cos, sin);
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

// Both loads are issued before either is converted.
__device__ void load_turns(const attncheck_rope_qk& call, unsigned batch, int64_t position, unsigned pair,
                           float (&cos)[kWidth], float (&sin)[kWidth]) {
  with_element_type(call.cos.dtype, [&]<class Table>() {
    const auto load = [&](const attncheck_tensor& table) {
      uint4 words[sizeof(Eight<Table>) / sizeof(uint4)];
      const Table* const first = &element<Table>(table, table_offset(table, batch, position, 0) + pair);
      for (size_t i = 0; i < sizeof words / sizeof(uint4); ++i)
        words[i] = reinterpret_cast<const uint4*>(first)[i];
      return reinterpret_cast<const Eight<Table>&>(words);
    };
    const Eight<Table> cosines = load(call.cos), sines = load(call.sin);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      cos[i] = static_cast<float>(cosines.values[i]);
      sin[i] = static_cast<float>(sines.values[i]);
    }
  });
}

// Rounds two channels with one instruction.
template <class Element>
__device__ uint32_t packed(float low, float high) {
  if constexpr (std::is_same_v<Element, __half>) {
    const __half2 both = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(both);
  } else {
    const __nv_bfloat162 both = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(both);
  }
}

template <class Element, bool kInterleaved, bool kRoundsOnce>
__device__ void turn_sixteen(const Job& job, uint4 (&words)[2], const float (&cos)[kWidth],
                             const float (&sin)[kWidth]) {
  float x[2 * kWidth];
#pragma unroll
  for (int i = 0; i < 2 * kWidth; ++i) x[i] = static_cast<float>(reinterpret_cast<Element*>(words)[i]);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    float &a = x[kInterleaved ? 2 * i : i], &b = x[kInterleaved ? 2 * i + 1 : i + kWidth];
    if constexpr (kRoundsOnce) {
      rotate(a, b, cos[i], job.direction * sin[i], ATTNCHECK_ROUNDING_SINGLE, ATTNCHECK_FP32);
    } else {
      turn(job, a, b, cos[i], sin[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < kWidth; ++i)
    reinterpret_cast<uint32_t*>(words)[i] = packed<Element>(x[2 * i], x[2 * i + 1]);
}

// Rows of whole vectors: one thread for sixteen channels of neighbouring heads, moved 16 bytes at a time.
template <class Element, bool kInterleaved, bool kRoundsOnce>
__global__ void __launch_bounds__(kThreads) rope_by_vectors(const __grid_constant__ Job job) {
  const attncheck_rope_qk& call = job.call;
  unsigned batch = blockIdx.x * kThreads + threadIdx.x;
  const unsigned pair = take_coordinate(batch, job.slots) * kWidth;
  const unsigned group = take_coordinate(batch, job.groups);
  const unsigned token = take_coordinate(batch, call.q.shape[2]);
  if (batch >= call.q.shape[0]) return;

  const bool is_k = group >= job.q_groups;
  const attncheck_tensor &in = is_k ? call.k : call.q, &out = is_k ? call.k_out : call.q_out;
  const unsigned head = (group - (is_k ? job.q_groups : 0)) * kHeadsOfAThread;
  const unsigned heads = static_cast<unsigned>(in.shape[1]) - head;
  const auto pairs = static_cast<unsigned>(call.rotary_dim) / 2;
  const bool turns = pair < pairs, adjacent = kInterleaved || !turns;
  const unsigned start = adjacent ? 2 * pair : pair, apart = adjacent ? kWidth : pairs;
  const auto vector_of = [&](const attncheck_tensor& tensor, unsigned n, unsigned half) {
    Element* const first = &element<Element>(tensor, offset_of(tensor, batch, head, token) + start);
    return reinterpret_cast<uint4*>(first + n * tensor.stride[1] + half * apart);
  };
#if __CUDA_ARCH__ >= 900
  hopper::wait_for_previous_grid();
  hopper::admit_next_grid();
#endif

  // The tables wait for the position, and the heads arrive meanwhile.
  const int64_t position = position_of(call, batch, token);
  uint4 words[kHeadsOfAThread][2];
#pragma unroll
  for (unsigned n = 0; n < kHeadsOfAThread; ++n) {
    for (unsigned half = 0; half < 2; ++half)
      words[n][half] = n == 0 || n < heads ? *vector_of(in, n, half) : uint4{};
  }

  if (turns) {
    float cos[kWidth], sin[kWidth];
    if (call.theta != 0) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i)
        form_turn(job, static_cast<float>(position), static_cast<int>(pair) + i, cos[i], sin[i]);
    } else {
      load_turns(call, batch, position, pair, cos, sin);
    }
#pragma unroll
    for (uint4(&sixteen)[2] : words) turn_sixteen<Element, kInterleaved, kRoundsOnce>(job, sixteen, cos, sin);
  }

#pragma unroll
  for (unsigned n = 0; n < kHeadsOfAThread; ++n) {
    for (unsigned half = 0; half < 2; ++half) {
      if (n == 0 || n < heads) *vector_of(out, n, half) = words[n][half];
    }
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
  return rounds_once ? rope_by_vectors<Element, kInterleaved, true>
                     : rope_by_vectors<Element, kInterleaved, false>;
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
  const int64_t slots = (call.in_place != 0 ? call.rotary_dim : channels) / (2 * kWidth),
                q_groups = ceil_div(call.q.shape[1], kHeadsOfAThread),
                groups = q_groups + ceil_div(call.k.shape[1], kHeadsOfAThread),
                threads = tokens * groups * slots;
  job.slots = static_cast<unsigned>(slots);
  job.q_groups = static_cast<unsigned>(q_groups);
  job.groups = static_cast<unsigned>(groups);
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
  hopper::launch_grid(kernel, {blocks, kThreads, 0, by_vectors && architecture() >= 90}, stream_of(context),
                      job);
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
