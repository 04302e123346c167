// Faults that were written without sight of the diagnosis, in order to measure it.
#pragma once

#include "kernels/faults/faults.hpp"

namespace attncheck::kernels {

inline void add_held_out_faults(Catalogue& /*catalogue*/) {}

}  // namespace attncheck::kernels
