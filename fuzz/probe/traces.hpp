// Inputs that hold a code of their own place show which element a kernel really used. Each function returns
// no statement if all are the right ones, and may throw CutShort.
#pragma once

#include "fuzz/probe/evidence.hpp"
#include "fuzz/runner/runner.hpp"

namespace attncheck {

Statement trace_mask(Runner& runner, std::span<const AttentionEvidence> pieces);
// Of the rows of Q, K and V, and the elements of a bias.
Diagnosis trace_inputs(Runner& runner, std::span<const AttentionEvidence> pieces);

// Which channel of K each one of Q is multiplied with, and by what factor.
Statement trace_channels(Runner& runner, std::span<const AttentionEvidence> pieces);

// Where one head's V or dO reaches an output, and how much each head and row adds to a gradient that is a
// sum.
Statement trace_summands(Runner& runner, std::span<const AttentionEvidence> failing, size_t output);

// The same for keys whose K and V are misread together.
Statement trace_joint_keys(Runner& runner, std::span<const AttentionEvidence> pieces);

// The same for the rows of dO.
Statement trace_incoming_gradient(Runner& runner, std::span<const AttentionEvidence> pieces);

}  // namespace attncheck
