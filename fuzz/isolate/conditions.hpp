// When a case fails: found by changing one field at a time.
#pragma once

#include <map>

#include "fuzz/isolate/trials.hpp"

namespace attncheck {

struct Conditions {
  Statements lines;
  Statement cause;  // if a condition gives the cause away; it is not among the lines
  SizeTests tests;
  std::vector<std::string> size_rules;       // those of the tests that --where can say
  std::map<std::string, Index> least_sizes;  // by field: the least that was seen to fail
};

Conditions find_conditions(const Case& failing, const Declaration& declaration, const Probe& probe);

}  // namespace attncheck
