#pragma once

#include "fuzz/findings/finding.hpp"
#include "fuzz/process/worker.hpp"

namespace attncheck {

// Has the worker of a Python kernel write a script for the finding into that folder, and runs it. Returns its
// path if it failed as the finding did, and otherwise "".
std::string script_that_reproduces(Worker& worker, const Finding& finding,
                                   const std::filesystem::path& folder);

}  // namespace attncheck
