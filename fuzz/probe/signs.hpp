// Causes that leave no values to fit, and are told by a pattern in the errors. Each function returns no
// statement if it finds none. `output` is the first wrong one.
#pragma once

#include "fuzz/probe/evidence.hpp"

namespace attncheck {

// The overflow or underflow that every wrong row is exposed to, while other rows are right.
Statement hazard_behind(const Relatives<AttentionEvidence>& relatives, size_t output);

// Whether each wrong row that holds anything holds what belongs in another row, head or batch.
Statement misplaced_results(std::span<const AttentionEvidence> failing, size_t output);

// Whether each row of dQ is right but for its Delta, or its LSE.
Statement wrong_row_statistic(std::span<const AttentionEvidence> failing);

// Whether rounding Delta, or its products, to the input type accounts for most of the error of dQ.
bool shows_rounded_delta(std::span<const AttentionEvidence> failing);

// The kernel's results on a case; nothing if it does not take it.
using Observe = std::function<std::optional<AttentionEvidence>(const Case&)>;

// The fewest undeclared roundings under which every failing piece passes.
Diagnosis looser_precision(const std::vector<AttentionEvidence>& failing, const Observe& observe);

}  // namespace attncheck
