// What a serving call's shapes say. Nothing here reads an element, so it serves host and device memory alike.
#pragma once

#include <algorithm>

#include "kernels/common/views.hpp"

namespace attncheck::kernels {

constexpr uint32_t kQuantisedTypes = ATTNCHECK_E4M3 | ATTNCHECK_E5M2 | ATTNCHECK_INT8;

inline bool is_quantised(const attncheck_tensor& tensor) { return (tensor.dtype & kQuantisedTypes) != 0; }

inline bool has_scaled_queries(const attncheck_attention& call) {
  return is_quantised(call.q) || present(call.q_scale);
}

inline bool has_scaled_keys(const attncheck_attention& call) {
  return is_quantised(call.k) || present(call.k_scale) || present(call.v_scale);
}

inline bool is_paged(const attncheck_attention& call) {
  return present(call.page_table) || present(call.key_indices);
}

// Whether the tensor holds the real values, with a batch row for each sequence.
inline bool has_dense_queries(const attncheck_attention& call) {
  return !present(call.cu_seqlens_q) && !present(call.key_indices) && !has_scaled_queries(call);
}

inline bool has_dense_keys(const attncheck_attention& call) {
  return !present(call.cu_seqlens_k) && !is_paged(call) && !present(call.k_new) && !has_scaled_keys(call);
}

// Whether a kernel that knows only dense tensors and kv_lens would get the call wrong.
inline bool is_serving_call(const attncheck_attention& call) {
  return present(call.q_lens) || call.per_sequence != 0 || !has_dense_queries(call) || !has_dense_keys(call);
}

inline int64_t sequence_count(const attncheck_attention& call) {
  return present(call.cu_seqlens_q) ? call.cu_seqlens_q.shape[0] - 1 : call.q.shape[0];
}

// The lengths of dense tensors that hold so many tokens of each sequence, and match the call's masks.
inline int64_t padded_q_len(const attncheck_attention& call, int64_t longest) {
  return std::max({int64_t{1}, longest, call.mask.shape[2], call.bias.shape[2], call.q_segments.shape[1]});
}

inline int64_t padded_kv_len(const attncheck_attention& call, int64_t longest) {
  return std::max({int64_t{1}, longest, call.mask.shape[3], call.bias.shape[3], call.kv_segments.shape[1]});
}

// For a call whose tensors are about to be replaced by dense ones.
inline attncheck_attention without_storage(attncheck_attention call) {
  call.cu_seqlens_q = call.cu_seqlens_k = call.page_table = call.key_indices = {};
  call.kv_indptr = call.kv_indices = call.last_page_len = {};
  call.k_new = call.v_new = call.q_scale = call.k_scale = call.v_scale = {};
  call.scales = 0;
  return call;
}

}  // namespace attncheck::kernels
