// Causes that are shown by changing one thing in the inputs, after which the kernel is right. Each function
// returns no statement if it finds none, and may throw CutShort.
#pragma once

#include "fuzz/probe/evidence.hpp"
#include "fuzz/runner/runner.hpp"

namespace attncheck {

using ProblemChange = std::function<void(AttentionProblem&)>;

// Whether the kernel is right on each piece once it is changed. A piece that is then not judged counts for
// neither side.
bool passes_after(Runner& runner, std::span<const AttentionEvidence> failing, const ProblemChange& change);

// The same call with a scale of V near 1. Beside a small one, whatever is scaled twice looks lost.
std::optional<AttentionEvidence> with_mild_v_scale(Runner& runner, const AttentionEvidence& given);

// Results that are not finite, because V or the stored codes are large.
Statement overflow_of_values(Runner& runner, std::span<const AttentionEvidence> failing);

// The same, because a term of the scores is.
Statement overflow_of_terms(Runner& runner, const AttentionEvidence& failure);

// NaN that comes from keys which no query sees.
Statement nan_of_hidden_keys(Runner& runner, const AttentionEvidence& failure);

// Whether scores that lie far apart go wrong even if any two keys side by side hold the row's maximum, so
// that nothing is ever rescaled.
bool fails_within_each_tile(Runner& runner, const AttentionEvidence& failure);

// Scales that are right only if all tokens have the same.
Statement misplaced_scales(Runner& runner, std::span<const AttentionEvidence> failing);

// dS is wrong under a softcap, although P is right.
Statement wrong_softcap_slope(Runner& runner, std::span<const AttentionEvidence> failing);

// Whether a wrong row of O is right among equal scores, and zero or NaN once they lie much further apart.
bool comes_of_wrong_maximum(Runner& runner, const AttentionEvidence& failure);

// Kernels often add a term for the distance without the query's position, so their scores may be low where
// the reference's are not.
Statement underflow_at_another_level(Runner& runner, const AttentionEvidence& failure);

// A row of an input that the first wrong row follows, although it has nothing to do with it. Or the
// mistake in the maximum, if a hidden key acts through that alone.
Statement stray_influence(Runner& runner, const AttentionEvidence& failure);
bool is_influence_of(const char* input, const Statement& found);

// A side tensor whose values do not change the wrong output, although they should.
Statement unread_input(Runner& runner, const AttentionEvidence& failure);

// Whether the kernel returns an LSE, and that is right on each piece although out is not.
bool has_right_lse(Runner& runner, std::span<const AttentionEvidence> failing);

// The last step of the forward pass that is still right, when nothing more is known.
Statement failing_step(Runner& runner, std::span<const AttentionEvidence> failing);

}  // namespace attncheck
