// Shrinks a saved call by dropping batch rows, heads, tokens and channels, and by simplifying its values.
#pragma once

#include "fuzz/case/case_file.hpp"
#include "fuzz/case/scope.hpp"

namespace attncheck {

using CallTest = std::function<bool(const CaseFile&)>;

// Each takes the steps that still fail, until none does.
CaseFile with_fewest_entries(CaseFile failing, const Scope& scope, const CallTest& fails);
CaseFile with_plainest_values(CaseFile failing, const Scope& scope, const CallTest& fails);

}  // namespace attncheck
