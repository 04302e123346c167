// A rule that holds on many cases names a mistake. An example shows only an effect, which several may have.
#pragma once

#include "fuzz/probe/evidence.hpp"

namespace attncheck {

// At any depth.
bool has_part(const Statement& whole, const std::function<bool(const Statement&)>& is_such);
bool mentions(const Statement& whole, StatementId id);
// Results of 0 have many causes.
bool says_zero(const Statement& rule);

// Whether what comes first is no more than an effect.
bool is_effect(const Diagnosis& found);

// Whether it says enough to take the place of an effect.
bool is_rule(const Diagnosis& found);

// Says so of such a diagnosis. Its first line tells where the results are wrong.
Diagnosis with_effects_marked(Diagnosis found);

}  // namespace attncheck
