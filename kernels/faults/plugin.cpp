#include "kernels/faults/faults.hpp"

const attncheck_kernel* attncheck_get_kernel(uint32_t index) {
  using namespace attncheck::kernels;
  static const Catalogue catalogue = [] {
    Catalogue faults;
    add_upstream_faults(faults);
    return faults;
  }();
  return catalogue.at(index);
}
