// Causes that leave no values to fit, and are told by a pattern in the errors. Each function returns no
// statement if it finds none. `output` is the first wrong one.
#pragma once

#include "fuzz/probe/evidence.hpp"

namespace attncheck {

// The overflow or underflow that every wrong row is exposed to, while other rows are right. If the kernel can
// be called, it must also pass once the exposure is taken away.
using PassesAfter = std::function<bool(const std::function<void(AttentionProblem&)>& change)>;
Statement hazard_behind(const Relatives<AttentionEvidence>& relatives, size_t output,
                        const PassesAfter& passes_after = {});

// What LSE is made of, in place of a row's maximum plus the logarithm of its sum.
Statement wrong_lse_formula(std::span<const AttentionEvidence> failing);

// Whether each wrong row that holds anything holds what belongs in another row, head or batch.
Statement misplaced_results(std::span<const AttentionEvidence> failing, size_t output);

// Whether each row of dQ is right but for its Delta, or its LSE.
Statement wrong_row_statistic(std::span<const AttentionEvidence> failing);

}  // namespace attncheck
