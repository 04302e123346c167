// What `attncheck tune` prints.
#pragma once

#include "tools/tune/tune.hpp"

namespace attncheck {

// That it passed the gate, or why it was dropped.
std::string fate_of(const TunedConfig& config);

// For each pattern, the fastest configuration among those that were timed on all the default's cases.
std::vector<std::string> fastest_configs(const BenchResult& times);

// What was left out, and why there is no comparison if there is none.
std::vector<std::string> tune_notes(const TuneResult& result);

std::string tune_table(const TuneResult& result);

}  // namespace attncheck
