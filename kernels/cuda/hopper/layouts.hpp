// Which [B, H, S, D] views the Hopper kernels address in place, and how the copy engine is told of them.
#pragma once

#include <attncheck/plugin.h>
#include <cuda.h>

namespace attncheck::kernels::cuda::hopper {

// Each row is contiguous, and is whole 16-byte vectors at aligned addresses.
bool has_vector_rows(const attncheck_tensor& tensor);

// Vector rows, and strides that a tensor map can hold.
bool fits_tensor_map(const attncheck_tensor& tensor);

// For boxes of `tokens` tokens by one panel of channels, in the 128-byte swizzle.
CUtensorMap tensor_map_of(const attncheck_tensor& tensor, int tokens);

}  // namespace attncheck::kernels::cuda::hopper
