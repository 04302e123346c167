#pragma once

#include "fuzz/isolate/trials.hpp"

namespace attncheck {

// Whether a paged case fails only for its pages' large ids, or for their large offsets in the pool.
Statement page_number_cause(const Case& failing, const Probe& probe);

}  // namespace attncheck
