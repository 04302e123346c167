// The planted faults. Each is a realistic change to one step of the CPU kernel, never a tampered result.
#pragma once

#include "kernels/cpu/listing.hpp"

namespace attncheck::kernels {

void add_upstream_faults(Catalogue& catalogue);

}  // namespace attncheck::kernels
