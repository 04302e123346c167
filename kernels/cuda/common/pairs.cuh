// What the plug-in header says of one query and one key. Calls come through with_broadcast_strides.
#pragma once

#include "kernels/cuda/common/elements.cuh"

namespace attncheck::kernels::cuda {

struct Pair {
  int64_t batch, head, query, key;
};

// -1 for padding, and past the end.
__device__ inline int64_t position_of(const attncheck_tensor& positions, int64_t index, int64_t length) {
  if (index >= length) return -1;
  return positions.rank > 0 ? element<int32_t>(positions, index) : index;
}

__device__ inline int64_t query_position(const attncheck_attention& call, int64_t query) {
  return position_of(call.q_positions, query, call.q.shape[2]);
}

__device__ inline int64_t key_position(const attncheck_attention& call, int64_t key) {
  return position_of(call.kv_positions, key, call.k.shape[2]);
}

__device__ inline int32_t segment_of(const attncheck_tensor& segments, int64_t batch, int64_t index) {
  return segments.rank > 0 ? element<int32_t>(segments, batch * segments.shape[1] + index) : 0;
}

__device__ inline int64_t heads_per_kv_head(const attncheck_attention& call) {
  return call.q.shape[1] / call.k.shape[1];
}

// The query's place in the LSE.
__device__ inline int64_t row_of(const attncheck_attention& call, const Pair& pair) {
  return (pair.batch * call.q.shape[1] + pair.head) * call.q.shape[2] + pair.query;
}

// The mask itself is read only in the blocks that the block map calls partial.
__device__ inline bool mask_allows(const attncheck_attention& call, const Pair& pair) {
  if (call.block_map.rank > 0) {
    const int64_t block =
        offset_of(call.block_map, pair.batch, pair.head, pair.query / call.block_q, pair.key / call.block_kv);
    const uint8_t kind = element<uint8_t>(call.block_map, block);
    if (kind != ATTNCHECK_BLOCK_PARTIAL) return kind == ATTNCHECK_BLOCK_FULL;
  }
  return call.mask.rank == 0 ||
         element<uint8_t>(call.mask, offset_of(call.mask, pair.batch, pair.head, pair.query, pair.key)) != 0;
}

__device__ inline bool is_visible(const attncheck_attention& call, const Pair& pair) {
  const int64_t query = query_position(call, pair.query);
  const int64_t j = key_position(call, pair.key);
  if (query < 0 || j < 0) return false;
  const int64_t p = query + call.q_offset;
  if (call.causal != 0 && j > p && j >= call.prefix) return false;
  if (call.window_left >= 0 && p - j > call.window_left) return false;
  if (call.window_right >= 0 && j - p > call.window_right) return false;
  if (call.kv_lens.rank > 0 && j >= element<int32_t>(call.kv_lens, pair.batch)) return false;
  return segment_of(call.q_segments, pair.batch, pair.query) ==
             segment_of(call.kv_segments, pair.batch, pair.key) &&
         mask_allows(call, pair);
}

struct Score {
  float value;
  float cap_slope;  // the derivative of the softcap; 1 without one
};

// For a visible pair, from q.k. The scaling never fuses, so that all passes get the same bits.
__device__ inline Score score_of(const attncheck_attention& call, const Pair& pair, float dot) {
  Score score{__fmul_rn(call.scale, dot), 1.0F};
  if (call.softcap != 0.0F) {
    const float capped = tanhf(score.value / call.softcap);
    score = {__fmul_rn(call.softcap, capped), 1.0F - capped * capped};
  }
  if (call.bias.rank > 0) {
    score.value += load_float(call.bias, offset_of(call.bias, pair.batch, pair.head, pair.query, pair.key));
  }
  if (call.alibi_slopes.rank > 0) {
    const int64_t distance = query_position(call, pair.query) + call.q_offset - key_position(call, pair.key);
    const float slope = element<float>(call.alibi_slopes, pair.head);
    score.value = fmaf(-slope, fabsf(static_cast<float>(distance)), score.value);
  }
  return score;
}

// exp(score - reference), for a row's maximum or its LSE. Both are -inf while the row is empty.
__device__ inline float weight_of(float score, float reference) {
  return reference == -INFINITY ? 0.0F : expf(score - reference);
}

}  // namespace attncheck::kernels::cuda
