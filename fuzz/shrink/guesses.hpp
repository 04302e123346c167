#pragma once

#include "fuzz/case/scope.hpp"

namespace attncheck {

// Guesses at where shrinking `c` will end, plainest first: the least sizes with none, one or two of its
// options and with all of them, and then some of its own sizes. Most will pass, and a pass costs no process.
std::vector<Case> shrink_guesses(const Case& c, const Scope& scope, bool in_backward = false);

}  // namespace attncheck
