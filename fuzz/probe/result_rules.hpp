// Rules for one wrong output of attention, from the results alone.
#pragma once

#include "fuzz/probe/specimens.hpp"

namespace attncheck {

// What the results are in place of the right ones.
Statement results_rule(Specimens& specimens, size_t output);

// The rule by which they are stored in the wrong place, if they are.
Statement written_elsewhere(std::span<const AttentionEvidence> failing, size_t output);

// The rule for the part that is wrong, if it has one.
Statement wrong_part(Specimens& specimens, size_t output);

// The same, if that part comes last in the order in which a kernel works.
Statement unreached_part(Specimens& specimens, size_t output);

// That all the wrong elements are one number, other than 0.
Diagnosis left_at_one_number(Specimens& specimens, size_t output);

}  // namespace attncheck
