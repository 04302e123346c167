// New keys that are brought to a quantised cache's type before they are attended to. Variants and planted
// faults both build on it.
#pragma once

#include "kernels/cpu/quantised.hpp"
#include "kernels/cpu/serving.hpp"

namespace attncheck::kernels {

class ConvertedNewKeys : public Serving {
 public:
  using Serving::Serving;

 protected:
  // Both `value` and the result are in units of the cache's scale.
  virtual float converted(uint32_t cache_type, const Sequence& sequence, float value) const = 0;

  void load_keys(const Call& call, const Sequence& sequence, const Call& dense, int64_t b) const override {
    Serving::load_keys(call, sequence, dense, b);
    // New keys bring no scales for each token.
    if (!present(call.k_new) || !is_quantised(call.k) || call.scales == ATTNCHECK_SCALES_TOKEN) return;
    for (const auto& [keys, scales] : {std::pair{dense.k, call.k_scale}, std::pair{dense.v, call.v_scale}}) {
      std::vector<float> row(static_cast<size_t>(keys.shape[3]));
      for (int64_t h = 0; h < keys.shape[1]; ++h) {
        const float scale = present(scales) ? scale_at(scales, {0, 0}, h) : 1;
        for (int64_t n = sequence.kv_len - sequence.q_len; n < sequence.kv_len; ++n) {
          load_token(keys, {}, {b, n}, h, row);
          for (float& value : row) value = converted(call.k.dtype, sequence, value / scale) * scale;
          store_token(keys, {b, n}, h, row);
        }
      }
    }
  }
};

}  // namespace attncheck::kernels
