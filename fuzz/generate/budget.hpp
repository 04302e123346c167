// Cuts a drawn case down to what a run can afford thousands of.
#pragma once

#include "fuzz/case/dice.hpp"
#include "fuzz/case/scope.hpp"

namespace attncheck {

// Of all its tensors. Building and checking one costs about as much as 30 query-key-channel products.
double elements(const Case& c);

// What most cases stay within.
inline constexpr double kElementBudget = 3e5;

// Roughly what judging an attention case takes on one core, with as few rows as are ever sampled.
double milliseconds(const Case& c, const Declaration& declaration);
// What a call of a model may take, in those.
double model_budget(const Declaration& declaration);

// These take a case that the scope admits, and keep it so.
Case fit_to_budget(Dice& dice, const Scope& scope, const Case& c);
Case fit_large_to_budget(const Scope& scope, const Case& c);
// Keeps the sizes, and samples the rows.
Case sampled_to_budget(const Scope& scope, const Case& c);

}  // namespace attncheck
