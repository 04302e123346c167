// Beside a quantised cache, correct kernels differ on the new keys. Some attend to them as they are given,
// and others append them first, and so attend to the nearest codes.
#pragma once

#include <functional>

#include "fuzz/judge/judge.hpp"

namespace attncheck {

// `expected` is for the keys as they are given. A row of the results that is wrong by it, but right for K, V
// or both as the cache would store them, gets those values and bounds instead. No bound is widened.
void allow_stored_new_keys(const AttentionProblem& problem, const Results& results,
                           const std::function<PerOutput<Expected>(const AttentionProblem&)>& expect_of,
                           PerOutput<Expected>& expected);

}  // namespace attncheck
