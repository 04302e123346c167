// The named sets of problems that `attncheck bench` times.
#pragma once

#include <string>
#include <vector>

#include "fuzz/case/where.hpp"

namespace attncheck {

// The pattern of a user's case files.
constexpr const char* kOwnCases = "files";

struct BenchCase {
  std::string pattern;  // the cases of one pattern share a geometric mean
  Case subject;
};

// "dense", "ltx2", "rope", "serving" or "sweep". Throws BadInput for any other name.
std::vector<BenchCase> bench_suite(std::string_view name);

// Gives every case each of the values, which are of dtype or head_dim.
std::vector<BenchCase> moved_to(const std::vector<BenchCase>& cases, const Field& field,
                                const std::vector<FieldValue>& values);

// The cases of a suite that meet the conditions. A suite that lacks the type or the head dim asked for moves
// to it.
std::vector<BenchCase> bench_suite(std::string_view name, const std::vector<Condition>& where);

// Whether memory is the limit, as in RoPE and in decode from pages.
bool counts_bytes(const Case& c);

// For attention, the forward pass's floating-point operations: 2 (D + Dv) for each pair that the lengths, the
// causal mask, the window and the prefix leave visible. For decode from pages, the bytes of those pairs' keys
// and values. For RoPE, the bytes read and written.
double work_of(const Case& c);

}  // namespace attncheck
