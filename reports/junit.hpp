#pragma once

#include "fuzz/campaign/result.hpp"

namespace attncheck {

// junit.xml: a failure for each finding, and an error if the run was cut short or judged too little.
std::string junit_text(const RunResult& result);

}  // namespace attncheck
