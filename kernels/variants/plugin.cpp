#include "kernels/variants/variants.hpp"

const attncheck_kernel* attncheck_get_kernel(uint32_t index) {
  using namespace attncheck::kernels;
  static const Catalogue catalogue = [] {
    Catalogue variants;
    add_schedule_variants(variants);
    add_rounding_variants(variants);
    add_tensor_core_variants(variants);
    add_declared_variants(variants);
    add_shipped_variants(variants);
    add_convention_variants(variants);
    add_sink_variants(variants);
    add_serving_variants(variants);
    add_fp8_variants(variants);
    return variants;
  }();
  return catalogue.at(index);
}
