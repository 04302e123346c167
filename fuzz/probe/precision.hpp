// Whether a failure is only a rounding that the kernel has not declared.
#pragma once

#include "fuzz/probe/evidence.hpp"
#include "fuzz/runner/runner.hpp"

namespace attncheck {

// The kernel's results on a case; nothing if it does not take it.
using Observe = std::function<std::optional<AttentionEvidence>(const Case&)>;

// The fewest roundings that the kernel really makes, and under which every failing piece passes. Its cause
// has the whole declaration as its remedy. It may throw CutShort.
Diagnosis undeclared_roundings(Runner& runner, std::vector<AttentionEvidence> failing,
                               const Observe& observe);

}  // namespace attncheck
