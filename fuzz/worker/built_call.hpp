// A case whose tensors come from a saved call.
#pragma once

#include "fuzz/case/saved_call.hpp"
#include "fuzz/worker/built_case.hpp"

namespace attncheck {

std::unique_ptr<BuiltCase> build_call(Runner& runner, const Case& c, const SavedCall& call, int threads);

}  // namespace attncheck
