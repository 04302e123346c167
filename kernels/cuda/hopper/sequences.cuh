// One sequence of a ragged batch, and the keys that its queries see.
#pragma once

#include "kernels/cuda/hopper/sequences.hpp"
#include "kernels/cuda/hopper/visibility.cuh"

namespace attncheck::kernels::cuda::hopper {

__device__ inline Span span_at(const Lengths& lengths, int index) {
  Span span{index, 0, lengths.limit};
  if (lengths.starts != nullptr) {
    const int first = __ldg(lengths.starts + index);
    span = {0, first, min(span.count, __ldg(lengths.starts + index + 1) - first)};
  }
  if (lengths.counts != nullptr) span.count = min(span.count, __ldg(lengths.counts + index));
  return span;
}

__device__ inline Sequence sequence_at(const Sequences& sequences, int index) {
  const Span queries = span_at(sequences.queries, index);
  const Span keys = span_at(sequences.keys, index);
  return {queries, keys, sequences.per_sequence ? keys.count - queries.count : 0};
}

template <class Call>
__device__ Interval keys_seen(const Call& call, const Sequence& sequence, int query) {
  return visible_positions<true>(call, query + sequence.shift, sequence.keys.count);
}

// A server frees the pages before this key, which lie behind the window of every query.
template <class Call>
__device__ int first_key_in_use(const Call& call, const Sequence& sequence) {
  return keys_seen(call, sequence, 0).first;
}

// The tiles that hold a key which one of these queries sees. There may be none.
template <class Call>
__device__ Interval tiles_seen(const Call& call, const Sequence& sequence, Interval queries, int tile_keys) {
  const int first = keys_seen(call, sequence, queries.first).first;
  const int last = keys_seen(call, sequence, queries.last).last;
  return first <= last ? Interval{first / tile_keys, last / tile_keys} : Interval{0, -1};
}

}  // namespace attncheck::kernels::cuda::hopper
