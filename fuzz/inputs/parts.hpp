// The steps of building a problem.
#pragma once

#include "fuzz/inputs/draws.hpp"
#include "reference/problem.hpp"

namespace attncheck {

// Segments, kv_lens, mask, bias and slopes.
void draw_side_tensors(const Case& c, AttentionProblem& problem);

// 1 where a query sees a key.
Tensor<uint8_t> draw_mask(const Case& c, Mask pattern, Axes axes, Stream stream);

// Q, K, V and dO, not yet rounded. The problem's options must be set.
void draw_values(const Case& c, AttentionProblem& problem);

// The rows to judge, ascending; empty for all.
std::vector<Index> sample_rows(const Case& c);

// Gives a tensor the values that a broadcast view of it has.
template <class T>
void repeat_for_view(Tensor<T>& tensor, View view) {
  if (!is_broadcast(view)) return;
  for_each_row(tensor.shape(), [&](Index b, Index h, Index i) {
    const T* first = tensor.row(view == View::kBroadcastBatch ? 0 : b, view == View::kBroadcastHeads ? 0 : h,
                                view == View::kBroadcastRows ? 0 : i);
    if (first != tensor.row(b, h, i)) std::copy_n(first, tensor.columns(), tensor.row(b, h, i));
  });
}

}  // namespace attncheck
