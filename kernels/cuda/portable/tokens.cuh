// Finds one token of a serving call, wherever it is stored. Calls come through with_broadcast_strides.
#pragma once

#include <cuda_fp8.h>

#include "kernels/cuda/common/sequences.cuh"

namespace attncheck::kernels::cuda::portable {

enum class Input { kQ, kK, kV };

// Indices on the first and third axes.
struct Place {
  int64_t page, slot;
};

__device__ inline float load_code(const attncheck_tensor& tensor, int64_t offset) {
  if (tensor.dtype == ATTNCHECK_E4M3) return static_cast<float>(element<__nv_fp8_e4m3>(tensor, offset));
  if (tensor.dtype == ATTNCHECK_E5M2) return static_cast<float>(element<__nv_fp8_e5m2>(tensor, offset));
  return tensor.dtype == ATTNCHECK_INT8 ? element<int8_t>(tensor, offset) : load_float(tensor, offset);
}

// To the nearest code, which saturates.
__device__ inline void store_code(const attncheck_tensor& tensor, int64_t offset, float value) {
  if (tensor.dtype == ATTNCHECK_E4M3) {
    element<__nv_fp8_e4m3>(tensor, offset) = __nv_fp8_e4m3(value);
  } else if (tensor.dtype == ATTNCHECK_E5M2) {
    element<__nv_fp8_e5m2>(tensor, offset) = __nv_fp8_e5m2(value);
  } else if (tensor.dtype == ATTNCHECK_INT8) {
    element<int8_t>(tensor, offset) = static_cast<int8_t>(max(-128, min(127, __float2int_rn(value))));
  } else {
    store_float(tensor, offset, value);
  }
}

// One head's row. Zeros stand in for a token that must not be read, and past the last channel.
struct StoredToken {
  const attncheck_tensor* tensor = nullptr;
  int64_t start = 0;
  float scale = 1.0F;

  __device__ float at(int64_t channel) const {
    if (tensor == nullptr || channel >= tensor->shape[3]) return 0.0F;
    return scale * load_code(*tensor, start + channel * tensor->stride[3]);
  }
};

__device__ inline StoredToken token_at(const attncheck_tensor& tensor, int64_t head, Place place) {
  return {&tensor, offset_of(tensor, place.page, head, place.slot)};
}

__device__ inline StoredToken token_at(const attncheck_tensor& tensor, const attncheck_tensor& scales,
                                       int64_t head, Place place) {
  StoredToken token = token_at(tensor, head, place);
  if (scales.rank > 0) token.scale = element<float>(scales, offset_of(scales, place.page, head, place.slot));
  return token;
}

// The new keys have the same places.
__device__ inline Place query_place(const attncheck_attention& call, int64_t sequence, int64_t i) {
  const Span span = query_span(call, sequence);
  return {span.batch, span.first + i};
}

// Of key n in the cache. An index list's entry must not be -1.
__device__ inline Place key_place(const attncheck_attention& call, int64_t sequence, int64_t n) {
  const int64_t page_size = call.k.shape[2];
  if (call.key_indices.rank > 0) {
    const int64_t slot = listed_slot(call, sequence, n);
    return {slot / page_size, slot % page_size};
  }
  if (call.page_table.rank > 0)
    return {entry(call.page_table, sequence * call.page_table.shape[1] + n / page_size), n % page_size};
  const Span span = key_span(call, sequence);
  return {span.batch, span.first + n};
}

// A server may have freed the pages before every window.
__device__ inline bool is_in_use(const attncheck_attention& call, int64_t sequence, int64_t n) {
  if (n >= kv_len_of(call, sequence)) return false;
  if (call.key_indices.rank > 0) return listed_slot(call, sequence, n) >= 0;
  return call.window_left < 0 || q_offset_of(call, sequence) - n <= call.window_left;
}

__device__ inline StoredToken find_token(const attncheck_attention& call, Input input, int64_t sequence,
                                         int64_t head, int64_t n) {
  const int64_t q_len = q_len_of(call, sequence);
  if (input == Input::kQ)
    return n < q_len ? token_at(call.q, call.q_scale, head, query_place(call, sequence, n)) : StoredToken{};
  if (!is_in_use(call, sequence, n)) return {};
  const bool is_k = input == Input::kK;
  const int64_t first_new = kv_len_of(call, sequence) - q_len;
  if (call.k_new.rank > 0 && n >= first_new)
    return token_at(is_k ? call.k_new : call.v_new, head, query_place(call, sequence, n - first_new));
  return token_at(is_k ? call.k : call.v, is_k ? call.k_scale : call.v_scale, head,
                  key_place(call, sequence, n));
}

}  // namespace attncheck::kernels::cuda::portable
