// Reads back what a kernel really applies, with probe inputs. Every probe may throw CutShort.
#pragma once

#include "fuzz/probe/evidence.hpp"
#include "fuzz/runner/runner.hpp"

namespace attncheck {

constexpr Index kMostProbeCalls = 300;

// The same masks, with every score 0.
AttentionProblem with_equal_scores(AttentionProblem problem);

// [B, H, Sq, Sk]: each weight times `height`, through one-hot V. Nothing if it would take too many calls.
std::optional<Tensor<float>> read_weights(Runner& runner, const Case& placement, AttentionProblem probe,
                                          float height);

struct ObservedMask {
  Tensor<float> weights;   // [B, H, Sq, Sk]: above 0 where the query sees the key
  Tensor<Index> phantoms;  // for each query, the keys with value 0 that share its weight
  bool fits = false;       // whether the kernel's results are those of this mask
};

// Nothing if it would take too many calls.
std::optional<ObservedMask> observe_mask(Runner& runner, const AttentionEvidence& evidence);

// How the applied mask differs from the one asked for. Nothing, unless that difference accounts for the
// results of every piece of evidence.
std::vector<std::string> read_mask_back(Runner& runner, std::span<const AttentionEvidence> failing);
std::string read_gradient_mask_back(Runner& runner, std::span<const AttentionEvidence> failing);

// The same for the KV head that each query head reads, and for the rows and columns of RoPE's tables.
std::string read_heads_back(Runner& runner, std::span<const AttentionEvidence> failing);
std::string read_tables_back(Runner& runner, std::span<const RopeEvidence> failing);

// Whether a 16-bit kernel reads a float32 bias as if it had its own type.
std::string read_bias_type_back(Runner& runner, std::span<const AttentionEvidence> failing);

// How the weights differ from the softmax, if they do so in a telling way.
std::string read_weights_back(Runner& runner, std::span<const AttentionEvidence> failing);

}  // namespace attncheck
