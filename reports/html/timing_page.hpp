#pragma once

#include "reports/timing_report.hpp"

namespace attncheck {

// index.html of bench and of tune.
std::string timing_page(const TimingReport& report);

}  // namespace attncheck
