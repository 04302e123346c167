// A declared rounding blurs ordinary inputs, and would hide a kernel's logic. So some cases get a family on
// which nearly every step is exact: the more, the wider the declaration.
#pragma once

#include "fuzz/case/scope.hpp"

namespace attncheck {

// The case, or the same with such a family. Its seed decides.
Case with_exact_values_at_times(const Scope& scope, const Case& c);

}  // namespace attncheck
