// Whether a row keeps its bits on other pages, alone, and in chunks.
#pragma once

#include "fuzz/runner/runner.hpp"

namespace attncheck {

// Makes the calls that the case's `invariance` asks for. Returns a failure, or nothing. Throws CutShort.
std::optional<Verdict> find_variance(Runner& runner, const Case& c, const AttentionProblem& problem,
                                     const Results& results);

}  // namespace attncheck
