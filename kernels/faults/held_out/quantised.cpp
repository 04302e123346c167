// Held-out faults in quantised inputs.
#include <algorithm>

#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

struct Int8ScaleTakenForLargestValue : Serving {
  using Serving::Serving;
  void load_token(const attncheck_tensor& tensor, const attncheck_tensor& scales, Place place, int64_t h,
                  std::span<float> row) const override {
    Serving::load_token(tensor, scales, place, h, row);
    if (tensor.dtype != ATTNCHECK_INT8 || !present(scales)) return;
    for (float& value : row) value /= 127;
  }
};

struct AppendSaturatesAtFnuzLimit : Serving {
  using Serving::Serving;
  void store_cached(const attncheck_tensor& cache, const attncheck_tensor& scales, Place place, int64_t h,
                    std::span<float> row) const override {
    if (cache.dtype != ATTNCHECK_E4M3) return Serving::store_cached(cache, scales, place, h, row);
    const float scale = present(scales) ? scale_at(scales, place, h) : 1;
    for (float& value : row) value = std::clamp(value / scale, -240.0F, 240.0F);
    store_token(cache, place, h, row);
  }
};

}  // namespace

void add_held_out_quantised_faults(Catalogue& catalogue) {
  catalogue.add(with_quantised_inputs(cache_listing<Int8ScaleTakenForLargestValue>(
      "int8-scale-taken-for-largest-value",
      "an INT8 cache's scales are taken for the largest value and divided by 127, though they are already "
      "the step, so the cached keys and values are 127 times too small")));
  catalogue.add(with_quantised_inputs(cache_listing<AppendSaturatesAtFnuzLimit>(
      "append-saturates-at-240",
      "new keys and values are clamped to 240 for an E4M3 cache, the largest value of its FNUZ form, and not "
      "to 448, so larger ones are appended as 240; O is right",
      ATTNCHECK_APPENDS)));
}

}  // namespace attncheck::kernels
