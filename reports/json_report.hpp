// report.json. docs/reports.md describes its fields.
#pragma once

#include "fuzz/campaign/result.hpp"

namespace attncheck {

constexpr int kReportFormatVersion = 1;

// `complete` is false for a report that is written while the run goes on.
Json report_json(const RunResult& result, bool complete = true);

// Where finding number `index` is saved, within a report folder.
std::string finding_path(const Finding& finding, size_t index);

}  // namespace attncheck
