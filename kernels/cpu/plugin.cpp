#include "kernels/cpu/listing.hpp"

const attncheck_kernel* attncheck_get_kernel(uint32_t index) {
  using namespace attncheck::kernels;
  static const Catalogue catalogue = [] {
    Catalogue kernels;
    kernels.add(cpu_listing("cpu", "a readable tiled kernel that rounds as a GPU kernel does"));
    return kernels;
  }();
  return catalogue.at(index);
}
