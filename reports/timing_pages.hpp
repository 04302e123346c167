// index.html, summary.md and junit.xml of bench and of tune.
#pragma once

#include "reports/text.hpp"
#include "reports/timing_report.hpp"

namespace attncheck {

std::string timing_page(const TimingReport& report);
std::string timing_summary(const TimingReport& report);
std::string timing_junit(const TimingReport& report);

}  // namespace attncheck
