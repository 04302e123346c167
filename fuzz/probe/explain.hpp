// Finds what a kernel did wrong, from its behaviour alone.
#pragma once

#include "fuzz/probe/relatives.hpp"
#include "fuzz/runner/runner.hpp"

namespace attncheck {

// The kernel's results on a case; nothing if it does not take it.
std::optional<AttentionEvidence> observe_attention(Runner& runner, const Case& wanted);

class Compiles;
// Of the cases that fail in the pass that gives `output`.
Gatherer<AttentionEvidence> attention_gatherer(Runner& runner, Compiles& compiles, size_t output);

// The first line says where the results are wrong, and the others why, or that this is unknown.
Diagnosis explain_attention(Runner& runner, AttentionEvidence failure, const std::optional<Case>& unshrunk);
Diagnosis explain_rope(Runner& runner, RopeEvidence failure);

// Only the undeclared roundings that account for a failure, with the declaration as their remedy.
Statement measure_roundings(Runner& runner, const AttentionEvidence& failure);

}  // namespace attncheck
