// The data movement that a mesh needs from its device. All work is ordered on `stream`.
#pragma once

#include <attncheck/plugin.h>

#include <span>

namespace attncheck::kernels {

// Attention over some of the keys: dense float32 [B, H, S, C] and [B, H, S, 1]. Where the LSE is -inf there
// were no keys, and `out` is not read.
struct PartialAttention {
  attncheck_tensor out, lse;
};

// How many batch rows of `stacked` share one of the lists.
inline int64_t batch_of_rank(const attncheck_tensor& stacked, const attncheck_tensor& lists) {
  return stacked.shape[0] / (lists.rank == 2 ? lists.shape[0] : 1);
}

class Mover {
 public:
  virtual ~Mover() = default;

  // `to` and `from` have one shape, any rank and any strides. Types are equal, or both floating-point.
  virtual void copy(const attncheck_tensor& to, const attncheck_tensor& from, void* stream) const = 0;
  // to += from, where `to` is float32.
  virtual void add(const attncheck_tensor& to, const attncheck_tensor& from, void* stream) const = 0;
  // to[b, h, i, c] = from[b, h, rows[i], columns[c]], except where either is negative. The lists are dense
  // int32, and absent `columns` are all in order. Lists with a leading axis hold one list for each of
  // several ranks, whose batch rows are stacked in `to`. A batch of 1 in `from` is broadcast.
  virtual void gather(const attncheck_tensor& to, const attncheck_tensor& from, const attncheck_tensor& rows,
                      const attncheck_tensor& columns, void* stream) const = 0;
  // to[b, h, rows[i], c] = from[b, h, i, c], except where rows[i] is negative. Ranks may be stacked in
  // `from`, as in gather's `to`.
  virtual void scatter(const attncheck_tensor& to, const attncheck_tensor& from, const attncheck_tensor& rows,
                       void* stream) const = 0;
  // The reverse of a gather with columns: to[b, h, rows[i], columns[c]] += from[b, h, i, c], in float32. A
  // batch of 1 in `to` gets the sum. No row or column may be listed twice.
  virtual void scatter_add(const attncheck_tensor& to, const attncheck_tensor& from,
                           const attncheck_tensor& rows, const attncheck_tensor& columns,
                           void* stream) const = 0;
  // Makes `merged` the attention over the keys of both.
  virtual void merge(const PartialAttention& merged, const PartialAttention& part, void* stream) const = 0;
  // `to` is dense float32.
  virtual void fill(const attncheck_tensor& to, float value, void* stream) const = 0;
  // `to` is dense.
  virtual void zero(const attncheck_tensor& to, void* stream) const = 0;
  // `to` is dense int32. `values` may be freed as soon as this returns.
  virtual void upload(const attncheck_tensor& to, std::span<const int32_t> values, void* stream) const = 0;
  // Classes each block of `mask`, whose last two axes are multiples of the block sizes. Both are dense.
  virtual void classify_blocks(const attncheck_tensor& block_map, const attncheck_tensor& mask,
                               int64_t block_q, int64_t block_kv, void* stream) const = 0;
};

}  // namespace attncheck::kernels
