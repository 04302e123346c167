// Reads back the mask that a kernel really applies: with Q = 0 and one-hot V, out holds the weights.
#pragma once

#include "fuzz/diagnosis/evidence.hpp"
#include "fuzz/run/runner.hpp"

namespace attncheck {

struct ObservedMask {
  Tensor<float> weights;   // [B, H, Sq, Sk]: above 0 where the query sees the key
  Tensor<Index> phantoms;  // for each query, the keys with value 0 that share its weight
  bool fits = false;       // whether the kernel's results are those of this mask
};

// Nothing if it would take too many calls. Throws CutShort.
std::optional<ObservedMask> observe_mask(Runner& runner, const AttentionEvidence& evidence);

// How the applied mask differs from the one asked for. Nothing, unless that difference accounts for the
// results of every piece of evidence.
std::vector<std::string> read_mask_back(Runner& runner, std::span<const AttentionEvidence> evidence);

}  // namespace attncheck
