// The end of a run, which merge shares.
#pragma once

#include "reports/folder.hpp"

namespace attncheck {

// Writes the report if there is a folder, prints the summary and the findings after the first `printed`, and
// returns the exit code.
int conclude(RunResult result, ReportFolder* folder, size_t printed);

}  // namespace attncheck
