// The end of a run, which merge and probe share.
#pragma once

#include "cli/commands.hpp"
#include "reports/folder.hpp"

namespace attncheck {

// With what only the command line knows.
RunResult with_options(RunResult result, const Plan& plan, const RunArguments& arguments);
RunResult not_yet_run(const Plan& plan, const RunArguments& arguments);

// Writes the report if there is a folder, prints the summary and the findings after the first `printed`, and
// returns the exit code.
int conclude(RunResult result, ReportFolder* folder, size_t printed);

}  // namespace attncheck
