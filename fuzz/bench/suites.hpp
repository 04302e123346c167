// The named sets of problems that `attncheck bench` times.
#pragma once

#include <string>
#include <vector>

#include "reference/case.hpp"

namespace attncheck {

struct BenchCase {
  std::string pattern;  // the cases of one pattern share a geometric mean
  Case subject;
};

// "dense", "ltx2", "rope" or "sweep". Throws BadInput for any other name.
std::vector<BenchCase> bench_suite(std::string_view name);

// For attention, the forward pass's floating-point operations: 2 (D + Dv) for each visible pair of the
// causal mask, the window and the prefix. For RoPE, the bytes read and written.
double work_of(const Case& c);

}  // namespace attncheck
