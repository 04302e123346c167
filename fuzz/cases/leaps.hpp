#pragma once

#include "fuzz/cases/scope.hpp"

namespace attncheck {

// Guesses at where shrinking `c` will end, plainest first: the least sizes with none, one or two of its
// options, and last with all of them. Most will pass, and a pass costs no process.
std::vector<Case> leaps_from(const Case& c, const Scope& scope);

}  // namespace attncheck
