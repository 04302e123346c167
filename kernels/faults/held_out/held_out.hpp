// Faults that were written without sight of the diagnosis, in order to measure it.
#pragma once

#include "kernels/faults/faults.hpp"

namespace attncheck::kernels {

void add_held_out_option_faults(Catalogue& catalogue);
void add_held_out_forward_faults(Catalogue& catalogue);
void add_held_out_backward_faults(Catalogue& catalogue);
void add_held_out_sink_faults(Catalogue& catalogue);
void add_held_out_mesh_faults(Catalogue& catalogue);
void add_held_out_memory_faults(Catalogue& catalogue);
void add_held_out_rope_faults(Catalogue& catalogue);
void add_held_out_merge_faults(Catalogue& catalogue);
void add_held_out_packed_faults(Catalogue& catalogue);
void add_held_out_page_faults(Catalogue& catalogue);
void add_held_out_split_faults(Catalogue& catalogue);
void add_held_out_new_key_faults(Catalogue& catalogue);
void add_held_out_sparse_faults(Catalogue& catalogue);
void add_held_out_quantised_faults(Catalogue& catalogue);

inline void add_held_out_faults(Catalogue& catalogue) {
  add_held_out_option_faults(catalogue);
  add_held_out_forward_faults(catalogue);
  add_held_out_backward_faults(catalogue);
  add_held_out_sink_faults(catalogue);
  add_held_out_mesh_faults(catalogue);
  add_held_out_memory_faults(catalogue);
  add_held_out_rope_faults(catalogue);
  add_held_out_merge_faults(catalogue);
  add_held_out_packed_faults(catalogue);
  add_held_out_page_faults(catalogue);
  add_held_out_split_faults(catalogue);
  add_held_out_new_key_faults(catalogue);
  add_held_out_sparse_faults(catalogue);
  add_held_out_quantised_faults(catalogue);
}

}  // namespace attncheck::kernels
