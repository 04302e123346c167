#include "kernels/faults/faults.hpp"
#include "kernels/faults/rare/rare.hpp"

const attncheck_kernel* attncheck_get_kernel(uint32_t index) {
  using namespace attncheck::kernels;
  static const Catalogue catalogue = [] {
    Catalogue faults;
    add_upstream_faults(faults);
    add_option_faults(faults);
    add_gradient_faults(faults);
    add_integer_faults(faults);
    add_shard_faults(faults);
    add_exchange_faults(faults);
    add_stride_faults(faults);
    add_tail_faults(faults);
    add_value_faults(faults);
    add_softmax_faults(faults);
    add_state_faults(faults);
    add_memory_faults(faults);
    add_empty_row_faults(faults);
    add_rope_faults(faults);
    add_rope_angle_faults(faults);
    add_rope_qk_faults(faults);
    add_merge_faults(faults);
    add_shortcut_faults(faults);
    add_model_size_faults(faults);
    add_scale_faults(faults);
    add_sink_faults(faults);
    add_bias_gradient_faults(faults);
    add_lse_gradient_faults(faults);
    add_ragged_faults(faults);
    add_page_faults(faults);
    add_page_range_faults(faults);
    add_plan_faults(faults);
    add_split_faults(faults);
    add_invariance_faults(faults);
    add_new_key_faults(faults);
    add_latent_faults(faults);
    add_index_list_faults(faults);
    add_quantised_faults(faults);
    add_rare_faults(faults);
    return faults;
  }();
  return catalogue.at(index);
}
