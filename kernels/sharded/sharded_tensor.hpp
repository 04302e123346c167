// A dense buffer for each rank of a mesh. They lie one after another, so that a collective is one transfer.
#pragma once

#include <algorithm>

#include "kernels/common/arena.hpp"

namespace attncheck::kernels {

// Every tensor with a row for each token travels as [B, H, S, C]. In a call, LSE and segment ids have fewer
// axes.
inline attncheck_tensor as_token_rows(const attncheck_tensor& t) {
  if (t.rank == 3)
    return {t.data,
            t.dtype,
            4,
            {t.shape[0], t.shape[1], t.shape[2], 1},
            {t.stride[0], t.stride[1], t.stride[2], 1}};
  if (t.rank == 2)
    return {t.data, t.dtype, 4, {t.shape[0], 1, t.shape[1], 1}, {t.stride[0], 0, t.stride[1], 1}};
  return t;
}

inline attncheck_tensor as_lse(attncheck_tensor rows) {
  rows.rank = present(rows) ? 3 : 0;
  return rows;
}

inline attncheck_tensor as_segments(const attncheck_tensor& rows) {
  if (!present(rows)) return rows;
  return {rows.data, rows.dtype, 2, {rows.shape[0], rows.shape[2]}, {rows.stride[0], 1}};
}

inline attncheck_tensor as_float32(attncheck_tensor tensor) {
  tensor.dtype = ATTNCHECK_FP32;
  return tensor;
}

// A dense tensor as one row.
inline attncheck_tensor flattened(const attncheck_tensor& dense) {
  return {dense.data, dense.dtype, 1, {element_count(dense)}, {1}};
}

// The start of a dense tensor's memory, as a dense tensor with at most so many heads.
inline attncheck_tensor dense_with_heads(attncheck_tensor dense, int64_t heads) {
  dense.shape[1] = std::min(dense.shape[1], heads);
  dense.stride[0] = dense.shape[1] * dense.stride[1];
  return dense;
}

// A dense [B, heads, slots, C] with the type, batch and channels of `like`, if that is present.
inline attncheck_tensor take_like(Arena& arena, const attncheck_tensor& like, int64_t heads, int64_t slots) {
  if (!present(like)) return {};
  const attncheck_tensor rows = as_token_rows(like);
  return arena.take(rows.dtype, {rows.shape[0], heads, slots, rows.shape[3]});
}

class ShardedTensor {
 public:
  ShardedTensor() = default;
  // Each rank's buffer is like `whole`, with another length.
  ShardedTensor(Arena& arena, const attncheck_tensor& whole, int64_t ranks, int64_t slots) : ranks_(ranks) {
    if (!present(whole)) return;
    const attncheck_tensor rows = as_token_rows(whole);
    all_ = arena.take(rows.dtype, {ranks * rows.shape[0], rows.shape[1], slots, rows.shape[3]});
  }

  explicit operator bool() const { return present(all_); }

  // [ranks * B, H, slots, C]
  const attncheck_tensor& all() const { return all_; }
  attncheck_tensor of(int64_t rank, int64_t count = 1) const {
    const int64_t batch = all_.shape[0] / ranks_;
    return present(all_) ? slice(all_, 0, rank * batch, count * batch) : all_;
  }

  // [ranks, B, H, slots * C]
  attncheck_tensor by_rank() const {
    const int64_t batch = all_.shape[0] / ranks_;
    return {all_.data,
            all_.dtype,
            4,
            {ranks_, batch, all_.shape[1], all_.stride[1]},
            {batch * all_.stride[0], all_.stride[0], all_.stride[1], 1}};
  }

  // The same axes over dense rows in which the ranks' shards follow each other.
  attncheck_tensor places_in(const attncheck_tensor& joined) const {
    const int64_t shard = all_.stride[1];
    return {joined.data,
            joined.dtype,
            4,
            {ranks_, joined.shape[0], joined.shape[1], shard},
            {shard, joined.stride[0], joined.stride[1], 1}};
  }

 private:
  int64_t ranks_ = 1;
  attncheck_tensor all_{};
};

}  // namespace attncheck::kernels
