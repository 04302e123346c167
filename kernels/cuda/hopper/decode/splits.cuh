// Which splits of one sequence hold keys that a query sees. The decode kernel and the merge must agree on it.
#pragma once

#include "kernels/cuda/hopper/decode/cache.cuh"
#include "kernels/cuda/hopper/visibility.cuh"

namespace attncheck::kernels::cuda::hopper::decode {

struct Sequence {
  int length;
  int end_key;  // no query sees this key or a later one
  int splits;   // at least 1, so that an empty sequence gets its zeros
};

__device__ inline Sequence sequence_at(const Launch& launch, int batch) {
  const int length = cached_length(launch.call, batch);
  const int last_token = static_cast<int>(launch.call.q.shape[2]) - 1;
  const int end_key = visible_positions<true>(launch.call, last_token, length).last + 1;
  return {length, end_key, max(end_key - launch.first_key - 1, 0) / launch.split_keys + 1};
}

__device__ inline Row partial_row(const Launch& launch, int split, const Row& row) {
  return {split * static_cast<int>(launch.call.q.shape[0]) + row.batch, row.head, row.token};
}

__device__ inline float2& partial_totals(const Launch& launch, const Row& partial) {
  const attncheck_tensor& totals = launch.partial_totals;
  return reinterpret_cast<float2&>(
      element<float>(totals, offset_of(totals, partial.batch, partial.head, partial.token)));
}

__device__ inline void store_lse(const attncheck_attention& call, const Row& row, float lse) {
  if (call.lse.rank > 0)
    element<float>(call.lse, (row.batch * call.q.shape[1] + row.head) * call.q.shape[2] + row.token) = lse;
}

}  // namespace attncheck::kernels::cuda::hopper::decode
