// The planted faults. Each is a realistic change to one step of the CPU kernel, never a tampered result.
#pragma once

#include "kernels/cpu/listing.hpp"

namespace attncheck::kernels {

void add_upstream_faults(Catalogue& catalogue);
void add_option_faults(Catalogue& catalogue);
void add_gradient_faults(Catalogue& catalogue);
void add_integer_faults(Catalogue& catalogue);
void add_shard_faults(Catalogue& catalogue);
void add_exchange_faults(Catalogue& catalogue);
void add_stride_faults(Catalogue& catalogue);
void add_tail_faults(Catalogue& catalogue);
void add_value_faults(Catalogue& catalogue);
void add_softmax_faults(Catalogue& catalogue);
void add_state_faults(Catalogue& catalogue);
void add_memory_faults(Catalogue& catalogue);
void add_empty_row_faults(Catalogue& catalogue);
void add_rope_faults(Catalogue& catalogue);
void add_rope_angle_faults(Catalogue& catalogue);
void add_rope_qk_faults(Catalogue& catalogue);
void add_merge_faults(Catalogue& catalogue);
void add_shortcut_faults(Catalogue& catalogue);
void add_model_size_faults(Catalogue& catalogue);
void add_scale_faults(Catalogue& catalogue);
void add_sink_faults(Catalogue& catalogue);
void add_bias_gradient_faults(Catalogue& catalogue);
void add_lse_gradient_faults(Catalogue& catalogue);
void add_ragged_faults(Catalogue& catalogue);
void add_page_faults(Catalogue& catalogue);
void add_page_range_faults(Catalogue& catalogue);
void add_plan_faults(Catalogue& catalogue);
void add_split_faults(Catalogue& catalogue);
void add_invariance_faults(Catalogue& catalogue);
void add_new_key_faults(Catalogue& catalogue);
void add_latent_faults(Catalogue& catalogue);
void add_index_list_faults(Catalogue& catalogue);
void add_quantised_faults(Catalogue& catalogue);

// A fault in the launcher, which hands wrong arguments to a correct kernel.
struct Launcher : Flash {
  virtual Call arguments(Call call) const = 0;

  void forward(const Call& call, attncheck_context& context) const override {
    Flash::forward(arguments(call), context);
  }
  void backward(const Call& call, attncheck_context& context) const override {
    Flash::backward(arguments(call), context);
  }
};

// The same for a serving call.
struct ServingLauncher : Serving {
  using Serving::Serving;
  virtual Call arguments(Call call) const = 0;

  void forward(const Call& call, attncheck_context& context) const override {
    Serving::forward(arguments(call), context);
  }
  void backward(const Call& call, attncheck_context& context) const override {
    Serving::backward(arguments(call), context);
  }
};

// Real kernels have separate code for each pass, so a shared step is often wrong in just one.
template <class Fault>
struct ForwardOnly : Fault {
  void backward(const Call& call, attncheck_context& context) const override {
    Flash().backward(call, context);
  }
};

template <class Fault>
struct BackwardOnly : Fault {
  void forward(const Call& call, attncheck_context& context) const override {
    Flash().forward(call, context);
  }
};

}  // namespace attncheck::kernels
