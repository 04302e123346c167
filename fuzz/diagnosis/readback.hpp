// Reads back the mask that a kernel really applies: with Q = 0 and one-hot V, out holds the weights.
#pragma once

#include "fuzz/diagnosis/evidence.hpp"
#include "fuzz/run/runner.hpp"

namespace attncheck {

// How the applied mask differs from the one asked for. Nothing, unless that difference accounts for the
// results of every piece of evidence.
std::vector<std::string> read_mask_back(Runner& runner, std::span<const AttentionEvidence> evidence);

}  // namespace attncheck
