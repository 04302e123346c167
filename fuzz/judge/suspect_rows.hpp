// A large case has exact values for a sample of its rows. The other rows are screened.
#pragma once

#include "fuzz/judge/judge.hpp"

namespace attncheck {

// Adds to the problem's sample some rows whose results look wrong: unwritten, not finite, larger than any
// value, far from their neighbours', or a dQ that is not zero though dO is. The reference then decides, so a
// suspicion needs no proof.
void add_suspect_rows(AttentionProblem& problem, const Results& results);

}  // namespace attncheck
