// Reads back what a kernel really applies, with probe inputs. Every probe may throw CutShort, and says
// nothing unless what it read accounts for the results of every piece of evidence.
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
  Tensor<float> weights;    // [B, H, Sq, Sk]
  Tensor<uint8_t> visible;  // where they are above 0
  Tensor<Index> phantoms;   // for each query, the keys with value 0 that share its weight
  bool fits = false;        // whether the kernel's results are those of this mask
};

// Nothing if it would take too many calls.
std::optional<ObservedMask> observe_mask(Runner& runner, const AttentionEvidence& evidence);

struct MaskReading {
  const AttentionEvidence* evidence;
  Tensor<uint8_t> asked, applied;  // [B, H, Sq, Sk]
};

// Adds the rules by which the readings differ to `lead`. Where there is no rule, an example names no cause.
// `lacking` is what a query does to a key that is asked for and not applied.
Diagnosis mask_difference(std::span<const MaskReading> readings, Statement lead,
                          StatementId lacking = "does-not-see"_id);
// Whether its rules pick out exactly the pairs that differ.
bool has_exact_rules(const Diagnosis& mask);

Diagnosis read_mask_back(Runner& runner, std::span<const AttentionEvidence> failing);
// Equal scores are exact at any precision, so what these two read is wrong even if it does not account for
// the whole error. The first tells only of keys that fill up a tile.
Diagnosis read_padding_back(Runner& runner, std::span<const AttentionEvidence> failing);
Diagnosis read_mask_back_alone(Runner& runner, std::span<const AttentionEvidence> failing);
Diagnosis read_gradient_mask_back(Runner& runner, std::span<const AttentionEvidence> failing);

// Keys that get more weight than others, although all scores are equal.
Diagnosis read_unequal_weights_back(Runner& runner, std::span<const AttentionEvidence> failing);

// The value that the kernel takes each code of a quantised cache for.
Statement read_codes_back(Runner& runner, std::span<const AttentionEvidence> failing);

// The rows and columns of RoPE's tables.
Statement read_tables_back(Runner& runner, std::span<const RopeEvidence> failing);

// Whether a 16-bit kernel reads a float32 bias as if it had its own type.
Statement read_bias_type_back(Runner& runner, std::span<const AttentionEvidence> failing);

// How the weights differ from the softmax, if they do so in a telling way.
Statement read_weights_back(Runner& runner, std::span<const AttentionEvidence> failing);

// Memory that a kernel has no business reading holds NaN. If zeros there make it pass, it does read it.
Statement find_stray_read(Runner& runner, std::span<const AttentionEvidence> failing);
Statement find_stray_read(Runner& runner, std::span<const RopeEvidence> failing);
// `passes` calls the kernel again.
Statement find_stray_read(Runner& runner, Op op, AnyProblem problem, const char* output,
                          const std::function<bool()>& passes);

}  // namespace attncheck
