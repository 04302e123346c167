// RapidCheck generators of cases.
#pragma once

#include <rapidcheck/Gen.h>

#include "fuzz/case/scope.hpp"

namespace attncheck {

// Cases in the scope, which shrink through smaller_neighbours. It fails to generate if it can find none.
// With a turn in the schedule of models' calls, it gives such a call if it can.
rc::Gen<Case> cases_in(const Scope& scope, std::optional<uint64_t> model_turn = {});

// A kernel that compiles gets its cases in runs of this length, each of which needs one compile.
inline uint64_t run_length(const Declaration& declaration) { return declaration.compiles() ? 16 : 1; }

// Case `index` of a run. It depends on nothing but these arguments.
std::optional<Case> generate_case(const Scope& scope, uint64_t seed, uint64_t index);

}  // namespace attncheck
