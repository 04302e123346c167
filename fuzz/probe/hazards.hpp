// Overflow and underflow leave no values to fit. They are told by which rows they strike.
#pragma once

#include "fuzz/probe/evidence.hpp"

namespace attncheck {

// The hazard that every wrong row is exposed to, while other rows are right; "" if there is none.
std::string hazard_behind(const Relatives<AttentionEvidence>& relatives, size_t first_wrong_output);

}  // namespace attncheck
