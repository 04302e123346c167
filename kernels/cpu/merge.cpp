#include "kernels/cpu/merge.hpp"

#include <algorithm>

namespace attncheck::kernels {

float Merge::load_lse(const attncheck_tensor& lse, int64_t h, int64_t t) const {
  const float value = load_element(lse, h * lse.shape[2] + t);
  return std::isinf(value) ? -INFINITY : value;
}

Merge::Weights Merge::weights_of(const attncheck_merge& /*call*/, float lse_a, float lse_b) const {
  const float largest = std::max(lse_a, lse_b);
  if (largest == -INFINITY) return {0, 0, -INFINITY};
  const float a = std::exp(lse_a - largest), b = std::exp(lse_b - largest);
  return {a / (a + b), b / (a + b), largest + std::log(a + b)};
}

// An empty side may hold NaN.
float Merge::blend(float a, float b, Weights weights) const {
  return (weights.a == 0 ? 0 : weights.a * a) + (weights.b == 0 ? 0 : weights.b * b);
}

void Merge::merge(const attncheck_merge& call, attncheck_context& /*context*/) const {
  const int64_t tokens = call.out.shape[2];
  for (int64_t t = 0; t < tokens; ++t) {
    for (int64_t h = 0; h < call.out.shape[1]; ++h) {
      const Weights weights = weights_of(call, load_lse(call.lse_a, h, t), load_lse(call.lse_b, h, t));
      store_element(call.lse, h * tokens + t, weights.lse);
      for (int64_t c = 0; c < call.out.shape[3]; ++c) {
        const auto at = [&](const attncheck_tensor& tensor) {
          return row_start(tensor, 0, h, t) + c * tensor.stride[3];
        };
        store_element(call.out, at(call.out),
                      blend(load_element(call.out_a, at(call.out_a)),
                            load_element(call.out_b, at(call.out_b)), weights));
      }
    }
  }
}

}  // namespace attncheck::kernels
