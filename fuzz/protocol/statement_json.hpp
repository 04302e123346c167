// A statement as the pipe and report.json hold it: {"id": ..., "parameters": [...], "remedy": ...}.
#pragma once

#include "fuzz/case/case_file.hpp"
#include "fuzz/case/statement.hpp"

namespace attncheck {

Json statement_json(const Statement& statement);

// Throws BadInput.
Statement statement_from(const Json& json);

}  // namespace attncheck
