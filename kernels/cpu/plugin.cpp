#include "kernels/cpu/listing.hpp"
#include "kernels/cpu/vector/vector_flash.hpp"
#include "kernels/cpu/vector/vector_rope.hpp"

const attncheck_kernel* attncheck_get_kernel(uint32_t index) {
  using namespace attncheck::kernels;
  static const Catalogue catalogue = [] {
    Catalogue kernels;
    kernels.add(also_declaring(
        kOptionalFeatures,
        cpu_listing<VectorFlash, VectorRope>("cpu", "a tiled kernel that rounds as a GPU kernel does")));
    return kernels;
  }();
  return catalogue.at(index);
}
