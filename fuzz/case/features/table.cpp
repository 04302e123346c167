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
const Feature& q_lens_feature();
const Feature& shared_rows_feature();
const Feature& packed_queries_feature();
const Feature& packed_keys_feature();
const Feature& key_indices_feature();
const Feature& new_keys_feature();
const Feature& quantised_feature();
const Feature& v_in_k_feature();
const Feature& paged_feature();
const Feature& invariance_feature();
const Feature& graph_feature();

std::span<const Feature* const> features() {
  static const std::array table{
      &scale_feature(),          &softcap_feature(),      &causal_feature(),        &prefix_feature(),
      &window_feature(),         &alibi_feature(),        &segments_feature(),      &kv_lens_feature(),
      &mask_feature(),           &bias_feature(),         &bias_gradient_feature(), &sinks_feature(),
      &sink_gradient_feature(),  &lse_gradient_feature(), &q_lens_feature(),        &shared_rows_feature(),
      &packed_queries_feature(), &packed_keys_feature(),  &key_indices_feature(),   &new_keys_feature(),
      &quantised_feature(),      &v_in_k_feature(),       &paged_feature(),         &invariance_feature(),
      &graph_feature()};
  return table;
}

}  // namespace attncheck
