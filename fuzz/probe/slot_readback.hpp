// Reads back which slots of a packed tensor or a pool each query really used.
#pragma once

#include "fuzz/probe/evidence.hpp"
#include "fuzz/runner/runner.hpp"

namespace attncheck {

bool has_storage_to_probe(const Runner& runner, const AttentionEvidence& failure);

// How the kernel finds the slots that it uses in place of the right ones. It may throw CutShort.
// With `looks_further`, a larger case may show them, if this one reads outside its cache.
Diagnosis misread_slots(Runner& runner, const AttentionEvidence& failure, bool looks_further);

// The slots that one sequence's queries should use, and those that they did. None if the keys are dense.
std::vector<Picture> draw_slots(Runner& runner, const AttentionEvidence& failure);

}  // namespace attncheck
