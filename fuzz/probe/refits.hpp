// Mistakes that differ from one sequence, head or row to the next. Each wrong part of the results is fitted
// by itself, with no further call of the kernel. All return no statement unless every wrong part fits.
#pragma once

#include "fuzz/probe/evidence.hpp"

namespace attncheck {

// A head, a sequence, a query or a channel that gets another's part of some input.
Statement misindexed_input(std::span<const AttentionEvidence> failing, size_t output);

// The position that a sequence's queries are given, unless it is always off by one.
Statement misplaced_queries(std::span<const AttentionEvidence> failing, size_t output);

// A feature's own counted mistake, a window's side, the prefix, or the number of keys or channels.
Statement miscounted(std::span<const AttentionEvidence> failing, size_t output);

// A mistake that the wrong rows have, while the others are right. It names their region, if they have one.
Statement mistake_in_wrong_rows(const Relatives<AttentionEvidence>& relatives, size_t output,
                                const Mistakes& mistakes);

}  // namespace attncheck
