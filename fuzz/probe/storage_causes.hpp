// What a kernel takes for granted of the way in which its keys are held.
#pragma once

#include "fuzz/probe/evidence.hpp"
#include "fuzz/runner/runner.hpp"

namespace attncheck {

// The diagnosis so far, or a better one if the fault is in how the kernel finds its keys.
Diagnosis with_storage_cause(Runner& runner, const AttentionEvidence& failure, Diagnosis found);

}  // namespace attncheck
