#pragma once

#include "fuzz/campaign/result.hpp"

namespace attncheck {

// summary.md, for a CI job's summary or a comment on a pull request.
std::string markdown_summary(const RunResult& result);

}  // namespace attncheck
