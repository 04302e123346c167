// Reads back which slots of a packed tensor or a pool each query really used.
#pragma once

#include "fuzz/probe/evidence.hpp"
#include "fuzz/runner/runner.hpp"

namespace attncheck {

// The diagnosis so far, or a better one if the fault is in how the kernel finds its keys.
Diagnosis with_storage_cause(Runner& runner, const AttentionEvidence& failure, Diagnosis found);

// The slots that one sequence's queries should use, and those that they did. None if the keys are dense.
std::vector<Picture> draw_slots(Runner& runner, const AttentionEvidence& failure);

}  // namespace attncheck
