// Arithmetic on tensor views. Nothing here reads an element, so it serves host and device memory alike.
#pragma once

#include <attncheck/plugin.h>

#include <cstdint>
#include <initializer_list>

namespace attncheck::kernels {

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

inline bool present(const attncheck_tensor& tensor) { return tensor.rank > 0; }

constexpr int64_t element_bytes(uint32_t dtype) {
  if ((dtype & (ATTNCHECK_UINT8 | ATTNCHECK_E4M3 | ATTNCHECK_E5M2 | ATTNCHECK_INT8)) != 0) return 1;
  if (dtype == ATTNCHECK_INT64) return 8;
  return dtype == ATTNCHECK_BF16 || dtype == ATTNCHECK_FP16 ? 2 : 4;
}

inline int64_t element_count(const attncheck_tensor& tensor) {
  int64_t count = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) count *= tensor.shape[axis];
  return count;
}

// The same elements with exactly four axes, of which the leading new ones have size 1.
inline attncheck_tensor with_four_axes(const attncheck_tensor& tensor) {
  attncheck_tensor view{tensor.data, tensor.dtype, 4, {1, 1, 1, 1}, {0, 0, 0, 0}};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    view.shape[4 - tensor.rank + axis] = tensor.shape[axis];
    view.stride[4 - tensor.rank + axis] = tensor.stride[axis];
  }
  return view;
}

// Stride 0 on each axis of size 1, so that any batch or head may index a mask, a bias or a block map.
inline attncheck_tensor broadcastable(attncheck_tensor tensor) {
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 1) tensor.stride[axis] = 0;
  }
  return tensor;
}

inline attncheck_tensor slice(attncheck_tensor tensor, int axis, int64_t first, int64_t count) {
  tensor.data = static_cast<char*>(tensor.data) + first * tensor.stride[axis] * element_bytes(tensor.dtype);
  tensor.shape[axis] = count;
  return tensor;
}

}  // namespace attncheck::kernels
