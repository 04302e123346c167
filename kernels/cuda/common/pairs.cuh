// What the plug-in header says of one query and one key. Calls come through with_broadcast_strides.
#pragma once

#include "kernels/cuda/common/sequences.cuh"

namespace attncheck::kernels::cuda {

// `batch` is the sequence, and the tokens count from its start.
struct Pair {
  int64_t batch, head, query, key;
};

// -1 for padding, and past the end.
__device__ inline int64_t position_of(const attncheck_tensor& positions, int64_t batch, int64_t index,
                                      int64_t length) {
  if (index >= length) return -1;
  return positions.rank > 0 ? element<int32_t>(positions, batch * positions.stride[0] + index) : index;
}

__device__ inline int64_t query_position(const attncheck_attention& call, const Pair& pair) {
  const int64_t position =
      position_of(call.q_positions, pair.batch, pair.query, query_span(call, pair.batch).count);
  // A shard's q_lens count positions, and not its rows.
  return call.q_lens.rank > 0 && position >= q_len_of(call, pair.batch) ? -1 : position;
}

__device__ inline int64_t key_position(const attncheck_attention& call, const Pair& pair) {
  const int64_t position = position_of(call.kv_positions, pair.batch, pair.key, key_count(call, pair.batch));
  return position >= 0 && call.key_indices.rank > 0 && listed_slot(call, pair.batch, pair.key) < 0 ? -1
                                                                                                   : position;
}

__device__ inline int32_t segment_of(const attncheck_tensor& segments, int64_t batch, int64_t index) {
  return segments.rank > 0 ? element<int32_t>(segments, batch * segments.shape[1] + index) : 0;
}

__device__ inline int64_t heads_per_kv_head(const attncheck_attention& call) {
  return call.q.shape[1] / call.k.shape[1];
}

// The query's place in the LSE.
__device__ inline int64_t row_of(const attncheck_attention& call, const Pair& pair) {
  const Span queries = query_span(call, pair.batch);
  return (queries.batch * call.q.shape[1] + pair.head) * call.q.shape[2] + queries.first + pair.query;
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

// The key positions that a query may see, and the segment that they must be in.
struct Reach {
  int64_t lowest = 0, highest = -1;
  int32_t segment = 0;
};

__device__ inline Reach reach_of(const attncheck_attention& call, const Pair& pair) {
  const int64_t query = query_position(call, pair);
  if (query < 0) return {};
  const int64_t p = query + q_offset_of(call, pair.batch);
  const int64_t farthest = INT32_MAX + abs(p);  // a wider window hides nothing, and its sum could overflow
  Reach reach{0, INT64_MAX, segment_of(call.q_segments, pair.batch, pair.query)};
  if (call.causal != 0) reach.highest = max(p, call.prefix - 1);
  if (call.window_left >= 0) reach.lowest = max(reach.lowest, p - min(call.window_left, farthest));
  if (call.window_right >= 0) reach.highest = min(reach.highest, p + min(call.window_right, farthest));
  if (call.kv_lens.rank > 0) reach.highest = min(reach.highest, kv_len_of(call, pair.batch) - 1);
  return reach;
}

struct Key {
  int64_t position;
  int32_t segment;

  __device__ bool is_in(const Reach& reach) const {
    return reach.lowest <= position && position <= reach.highest && segment == reach.segment;
  }
};

__device__ inline Key key_of(const attncheck_attention& call, const Pair& pair) {
  const int64_t position = key_position(call, pair);
  return {position, position < 0 ? 0 : segment_of(call.kv_segments, pair.batch, pair.key)};
}

__device__ inline bool is_visible(const attncheck_attention& call, const Pair& pair) {
  return key_of(call, pair).is_in(reach_of(call, pair)) && mask_allows(call, pair);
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
    const int64_t distance =
        query_position(call, pair) + q_offset_of(call, pair.batch) - key_position(call, pair);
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
