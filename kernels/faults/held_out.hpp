// Faults that were written without sight of the diagnosis, in order to measure it.
#pragma once

#include "kernels/faults/faults.hpp"

namespace attncheck::kernels {

void add_held_out_forward_faults(Catalogue& catalogue);
void add_held_out_backward_faults(Catalogue& catalogue);
void add_held_out_serving_faults(Catalogue& catalogue);
void add_held_out_quantised_faults(Catalogue& catalogue);
void add_held_out_mesh_faults(Catalogue& catalogue);
void add_held_out_rope_qk_faults(Catalogue& catalogue);
void add_held_out_merge_faults(Catalogue& catalogue);

}  // namespace attncheck::kernels
