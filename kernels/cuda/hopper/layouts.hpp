// Which [B, H, S, D] views the Hopper kernels address in place, and how the copy engine is told of them.
#pragma once

#include <attncheck/plugin.h>
#include <cuda.h>

#include <vector>

#include "kernels/common/arena.hpp"

namespace attncheck::kernels::cuda::hopper {

// Each row is contiguous, and is whole 16-byte vectors at aligned addresses.
bool has_vector_rows(const attncheck_tensor& tensor);

// Vector rows, and strides that a tensor map can hold.
bool fits_tensor_map(const attncheck_tensor& tensor);

// For boxes of `tokens` tokens by one panel of channels, in the 128-byte swizzle.
CUtensorMap tensor_map_of(const attncheck_tensor& tensor, int tokens);

// A view that does not fit a tensor map goes through a copy whose rows are padded to whole vectors.
class Repacking {
 public:
  // Each replaces such a view with its copy.
  void add_input(attncheck_tensor& tensor, Arena& arena) { add(tensor, inputs_, arena); }
  void add_output(attncheck_tensor& tensor, Arena& arena) { add(tensor, outputs_, arena); }

  void pack_inputs(void* stream) const;
  void unpack_outputs(void* stream) const;

 private:
  struct Copy {
    attncheck_tensor original, packed;
  };

  static void add(attncheck_tensor& tensor, std::vector<Copy>& copies, Arena& arena);

  std::vector<Copy> inputs_, outputs_;
};

}  // namespace attncheck::kernels::cuda::hopper
