// Errors of any cause fit a model that is wide enough. So a rounding counts only if the kernel shows it on
// inputs on which no other step is inexact, and only if the kernel is right where every step is exact.
#pragma once

#include "fuzz/probe/evidence.hpp"
#include "fuzz/runner/runner.hpp"

namespace attncheck {

// The probes keep the piece's shapes and masks, so they take the kernel's same path. Both may throw CutShort.

// The roundings that the kernel shows, and those that are too small for a probe of their own.
Precision roundings_shown(Runner& runner, const AttentionEvidence& piece);

// Whether one or two keys get exactly their weight, and the gradients that follow, under the flash model and
// the roundings of `precision` that such inputs do not avoid; and whether each row sums the keys that it
// sees, and no others.
bool is_right_where_exact(Runner& runner, const AttentionEvidence& piece, const Precision& precision);

// Whether the kernel returned an LSE, all of whose values the input type holds.
bool has_narrow_lse(const AttentionEvidence& piece);

}  // namespace attncheck
