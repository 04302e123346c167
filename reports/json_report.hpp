// report.json. docs/reports.md describes its fields.
#pragma once

#include "fuzz/campaign/result.hpp"

namespace attncheck {

constexpr int kReportFormatVersion = 1;

constexpr std::array<const char*, 5> kPictureKinds{"error", "expected-mask", "observed-mask",
                                                   "expected-slots", "observed-slots"};

// Later findings go without pictures, which keeps a report small enough to read back.
constexpr size_t kMostPicturedFindings = 50;

Json report_json(const RunResult& result);

// Where finding number `index` is saved, within a report folder.
std::string finding_path(const Finding& finding, size_t index);

}  // namespace attncheck
