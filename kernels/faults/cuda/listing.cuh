// How the simple CUDA kernel, with or without a fault, declares itself.
#pragma once

#include "kernels/common/publish.hpp"
#include "kernels/faults/cuda/simple_attention.cuh"

namespace attncheck::kernels::cuda::simple {

template <class S>
Listing listing(const char* name, const char* description, uint32_t extra_flags = 0) {
  Listing listed{.name = name,
                 .description = description,
                 .device = ATTNCHECK_DEVICE_CUDA,
                 .flags = ATTNCHECK_DETERMINISTIC | extra_flags,
                 .attention = std::make_shared<Attention<S>>(),
                 .require_machine = require_sm80};
  listed.attention_declaration.meshes = {};
  return listed;
}

}  // namespace attncheck::kernels::cuda::simple
