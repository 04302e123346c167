// What a kernel assumes of a tensor's place in memory: found by giving it the same case in every view.
#pragma once

#include "fuzz/isolate/trials.hpp"

namespace attncheck {

// None unless the case passes with that tensor dense.
Statement stride_cause(const Case& failing, const Declaration& declaration, const Probe& probe);

}  // namespace attncheck
