// Checks a diagnosis's advice by running the kernel under it, and says what kind of wrong a finding is.
#pragma once

#include "fuzz/findings/finding.hpp"
#include "fuzz/process/pool.hpp"

namespace attncheck {

// Strips each remedy that does not clear the finding's failures, from `lines` and from the finding's cause.
void keep_proved_remedies(Worker& worker, Finding& finding, Statements& lines);

// Coarser than declared, another convention, or wrong at any precision.
Statement kind_of_wrong(Worker& worker, const Finding& finding, const Statements& lines);

}  // namespace attncheck
