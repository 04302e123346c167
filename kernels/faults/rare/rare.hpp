// Faults that were written to be unlike all the others, and so are rarer.
#pragma once

#include "kernels/faults/faults.hpp"

namespace attncheck::kernels {

void add_rare_option_faults(Catalogue& catalogue);
void add_rare_forward_faults(Catalogue& catalogue);
void add_rare_backward_faults(Catalogue& catalogue);
void add_rare_sink_faults(Catalogue& catalogue);
void add_rare_mesh_faults(Catalogue& catalogue);
void add_rare_memory_faults(Catalogue& catalogue);
void add_rare_rope_faults(Catalogue& catalogue);
void add_rare_merge_faults(Catalogue& catalogue);
void add_rare_packed_faults(Catalogue& catalogue);
void add_rare_page_faults(Catalogue& catalogue);
void add_rare_split_faults(Catalogue& catalogue);
void add_rare_new_key_faults(Catalogue& catalogue);
void add_rare_sparse_faults(Catalogue& catalogue);
void add_rare_quantised_faults(Catalogue& catalogue);

inline void add_rare_faults(Catalogue& catalogue) {
  add_rare_option_faults(catalogue);
  add_rare_forward_faults(catalogue);
  add_rare_backward_faults(catalogue);
  add_rare_sink_faults(catalogue);
  add_rare_mesh_faults(catalogue);
  add_rare_memory_faults(catalogue);
  add_rare_rope_faults(catalogue);
  add_rare_merge_faults(catalogue);
  add_rare_packed_faults(catalogue);
  add_rare_page_faults(catalogue);
  add_rare_split_faults(catalogue);
  add_rare_new_key_faults(catalogue);
  add_rare_sparse_faults(catalogue);
  add_rare_quantised_faults(catalogue);
}

}  // namespace attncheck::kernels
