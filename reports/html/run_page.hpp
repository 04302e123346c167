#pragma once

#include "fuzz/campaign/result.hpp"
#include "reports/html/page.hpp"

namespace attncheck {

// With the badge that goes with the exit code.
Page page_for(ExitCode code, std::string title, std::string subtitle);

// index.html of gate, fuzz, replay and merge.
std::string run_page(const RunResult& result);

// A finding's diagnosis, pictures and commands.
Html finding_details(const RunResult& result, const Finding& finding, bool with_pictures);

}  // namespace attncheck
