#include "kernels/cpu/listing.hpp"
#include "kernels/cpu/vector_flash.hpp"

const attncheck_kernel* attncheck_get_kernel(uint32_t index) {
  using namespace attncheck::kernels;
  static const Catalogue catalogue = [] {
    Catalogue kernels;
    kernels.add(cpu_listing<VectorFlash>("cpu", "a tiled kernel that rounds as a GPU kernel does"));
    return kernels;
  }();
  return catalogue.at(index);
}
