// Which [B, H, S, D] views the Hopper kernels address in place, and how the copy engine is told of them.
#pragma once

#include <attncheck/plugin.h>
#include <cuda.h>

#include <vector>

#include "kernels/common/arena.hpp"
#include "kernels/cuda/hopper/sequences.hpp"

namespace attncheck::kernels::cuda::hopper {

template <class Element>
Element* data_or_null(const attncheck_tensor& tensor) {
  return present(tensor) ? static_cast<Element*>(tensor.data) : nullptr;
}

// Each row is contiguous, and is whole 16-byte vectors at aligned addresses.
bool has_vector_rows(const attncheck_tensor& tensor);

// Vector rows, and strides that a tensor map can hold.
bool fits_tensor_map(const attncheck_tensor& tensor);

// For boxes of `tokens` tokens by one panel of channels, in the 128-byte swizzle.
CUtensorMap tensor_map_of(const attncheck_tensor& tensor, int tokens);

// A cache whose rows are whole vectors, as 16-bit words.
attncheck_tensor words_of(attncheck_tensor cache);

// How tiles of this many keys are cut out of the call's K and V, and the map of such a cache's words.
Paging paging_of(const attncheck_attention& call, int tile_keys);
CUtensorMap tensor_map_of(const attncheck_tensor& words, const Paging& paging);

// A view that does not fit a tensor map goes through a copy whose rows are padded with zeros to whole
// vectors.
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
