// What a run did not judge, and why, in words.
#pragma once

#include "fuzz/campaign/result.hpp"

namespace attncheck {

std::vector<std::string> shortfall_lines(const RunResult& result);

std::string passed_over_sentence(const std::vector<std::string>& files);

}  // namespace attncheck
