// Each sequence's lengths and rows, read on the device so that a CUDA graph can be replayed on others.
// With index lists, each row of Q is a sequence of its own, whose keys are the entries of its list.
#pragma once

#include "kernels/cuda/common/elements.cuh"

namespace attncheck::kernels::cuda {

// Consecutive rows of one batch row of a tensor.
struct Span {
  int64_t batch, first, count;
};

__device__ inline int64_t entry(const attncheck_tensor& list, int64_t n) { return element<int32_t>(list, n); }

__device__ inline Span span_in(const attncheck_tensor& tensor, const attncheck_tensor& starts,
                               int64_t sequence) {
  if (starts.rank == 0) return {sequence, 0, tensor.shape[2]};
  const int64_t first = entry(starts, sequence);
  return {0, first, entry(starts, sequence + 1) - first};
}

// The rows that a sequence owns. A dense one owns its padding too.
__device__ inline Span query_span(const attncheck_attention& call, int64_t sequence) {
  if (call.key_indices.rank == 0) return span_in(call.q, call.cu_seqlens_q, sequence);
  const int64_t batch = sequence / call.q.shape[2];
  const int64_t row = sequence % call.q.shape[2];
  int64_t end = call.q.shape[2];
  if (call.cu_seqlens_q.rank > 0) {
    end = entry(call.cu_seqlens_q, call.cu_seqlens_q.shape[0] - 1);
  } else if (call.q_lens.rank > 0) {
    end = entry(call.q_lens, batch);
  }
  return {batch, row, row < end ? 1 : 0};
}

// Not for pages.
__device__ inline Span key_span(const attncheck_attention& call, int64_t sequence) {
  return span_in(call.k, call.cu_seqlens_k, sequence);
}

__device__ inline int64_t q_len_of(const attncheck_attention& call, int64_t sequence) {
  const bool listed = call.q_lens.rank > 0 && call.key_indices.rank == 0;
  return listed ? entry(call.q_lens, sequence) : query_span(call, sequence).count;
}

__device__ inline int64_t kv_len_of(const attncheck_attention& call, int64_t sequence) {
  if (call.key_indices.rank > 0) return call.key_indices.shape[1];
  return call.kv_lens.rank > 0 ? entry(call.kv_lens, sequence) : key_span(call, sequence).count;
}

// How many of a sequence's rows may hold a token. In a shard, any may.
__device__ inline int64_t query_count(const attncheck_attention& call, int64_t sequence) {
  return call.q_positions.rank > 0 ? call.q.shape[2] : q_len_of(call, sequence);
}

__device__ inline int64_t key_count(const attncheck_attention& call, int64_t sequence) {
  return call.kv_positions.rank > 0 ? call.k.shape[2] : kv_len_of(call, sequence);
}

// The position of a sequence's first query.
__device__ inline int64_t q_offset_of(const attncheck_attention& call, int64_t sequence) {
  return call.per_sequence != 0 ? kv_len_of(call, sequence) - q_len_of(call, sequence) : call.q_offset;
}

__device__ inline int64_t listed_slot(const attncheck_attention& call, int64_t sequence, int64_t n) {
  return entry(call.key_indices, sequence * call.key_indices.shape[1] + n);
}

}  // namespace attncheck::kernels::cuda
