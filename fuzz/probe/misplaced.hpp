// Results that are right, but stand in another row, head or batch.
#pragma once

#include "fuzz/probe/evidence.hpp"

namespace attncheck {

// "" unless each wrong row that holds anything holds what belongs in another.
std::string misplaced_results(std::span<const AttentionEvidence> failing, size_t output);

}  // namespace attncheck
