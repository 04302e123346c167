// Whether a failure is only a rounding that the kernel has not declared.
#pragma once

#include "fuzz/probe/evidence.hpp"

namespace attncheck {

// The kernel's results on a case; nothing if it does not take it.
using Observe = std::function<std::optional<AttentionEvidence>(const Case&)>;

// The fewest roundings under which every failing piece passes, and their declaration; "" if there are none.
std::string looser_precision(const std::vector<AttentionEvidence>& failing, const Observe& observe);

}  // namespace attncheck
