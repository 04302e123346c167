// summary.md and junit.xml of bench and of tune, and the words that their page shares with them.
#pragma once

#include "reports/timing_report.hpp"

namespace attncheck {

const char* timing_verdict(ExitCode code);

// "10 cases timed on CPU in 3.4 s."
std::string timing_sentence(const TimingReport& report);

// The table of means. A heading that starts with '>' is of a column of numbers.
const std::vector<std::string>& mean_headings();
std::vector<std::string> mean_cells(const BenchResult& times, const PatternMean& mean);

std::string timing_summary(const TimingReport& report);
std::string timing_junit(const TimingReport& report);

}  // namespace attncheck
