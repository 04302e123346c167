// What `attncheck bench` prints.
#pragma once

#include "tools/bench/result.hpp"

namespace attncheck {

// Without the fields that only say how it is judged.
std::string problem_text(Case c);

// Why an entry has no time.
std::string why_untimed(const BenchEntry& entry);

// "ours: 32 cases not timed: ...", for each contestant and reason.
std::vector<std::string> untimed_notes(const BenchResult& result);

std::string bench_heading(const BenchResult& result);
std::string bench_lines(const BenchResult& result, const BenchRow& row);
// For each pattern, the geometric means of each kernel's rate, and of its speed over the first kernel's.
std::string bench_means(const BenchResult& result);

}  // namespace attncheck
