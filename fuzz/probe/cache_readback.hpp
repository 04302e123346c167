// What a kernel that appends did to the cache, in place of writing each new key to its slot.
#pragma once

#include "fuzz/probe/evidence.hpp"
#include "fuzz/runner/runner.hpp"

namespace attncheck {

// Of a case on which the cache is wrong after the call. Nothing if no larger case shows why.
Diagnosis explain_appending(Runner& runner, const Case& failing);

}  // namespace attncheck
