// The call that comes before a primed case: whatever the kernel keeps from it is stale.
#pragma once

#include "fuzz/case/declaration.hpp"

namespace attncheck {

// `c` with other values, and with the change that `primed_by` names as far as the kernel declares it.
Case priming_case(const Case& c, const Declaration& declaration);

// The choices of `primed_by` that give `c` a priming call of their own, but for `views`.
std::vector<Priming> primings_of(const Case& c, const Declaration& declaration);

}  // namespace attncheck
