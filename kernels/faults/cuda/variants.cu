// The kernel that the CUDA faults are planted in, with none of them. It must never be flagged.
#include "kernels/faults/cuda/listing.cuh"

const attncheck_kernel* attncheck_get_kernel(uint32_t index) {
  using namespace attncheck::kernels;
  static const Catalogue catalogue = [] {
    Catalogue kernels;
    kernels.add(cuda::simple::listing<cuda::simple::Steps>(
        "cuda-simple", "a block for each token and a thread for each channel"));
    return kernels;
  }();
  return catalogue.at(index);
}
