// Failures that need other calls before them.
#pragma once

#include <span>

#include "fuzz/case/declaration.hpp"
#include "fuzz/case/fields.hpp"
#include "fuzz/case/statement.hpp"

namespace attncheck {

// The fields in which an earlier call differs, but for the seed and how the calls are judged.
std::vector<const Field*> differences(const Case& earlier, const Case& later);

// `earlier` with each change from `before` to `after` made too, in the fields that it shared with `before`.
Case changed_alike(Case earlier, const Case& before, const Case& after);

// That the later call fails only after the earlier one, and how that differs.
Statement kept_state(const Case& earlier, const Case& later);

// What the numbers of the failed calls, from 1, say about a failure that does not come on every call.
Statement failure_rate(std::span<const Index> failed_calls, Index calls);

}  // namespace attncheck
