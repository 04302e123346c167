#include "fuzz/case/feature.hpp"

namespace attncheck {

const Feature& scale_feature();
const Feature& softcap_feature();
const Feature& causal_feature();
const Feature& prefix_feature();
const Feature& window_feature();
const Feature& alibi_feature();
const Feature& segments_feature();
const Feature& kv_lens_feature();
const Feature& mask_feature();
const Feature& bias_feature();
const Feature& bias_gradient_feature();
const Feature& sinks_feature();
const Feature& sink_gradient_feature();
const Feature& lse_gradient_feature();

std::span<const Feature* const> features() {
  static const std::array table{&scale_feature(),         &softcap_feature(),       &causal_feature(),
                                &prefix_feature(),        &window_feature(),        &alibi_feature(),
                                &segments_feature(),      &kv_lens_feature(),       &mask_feature(),
                                &bias_feature(),          &bias_gradient_feature(), &sinks_feature(),
                                &sink_gradient_feature(), &lse_gradient_feature()};
  return table;
}

}  // namespace attncheck
