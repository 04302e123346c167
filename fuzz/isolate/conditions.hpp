// When a case fails: found by changing one field at a time.
#pragma once

#include "fuzz/isolate/trials.hpp"

namespace attncheck {

// What a case must meet to fail in the same way, beyond being as large as the shrunk one.
using SizeTests = std::vector<std::function<bool(const Case&)>>;

struct Conditions {
  std::vector<std::string> lines;
  std::string cause;  // if a condition gives the cause away; it is not among the lines
  SizeTests tests;
  std::vector<std::string> size_rules;  // those of the tests that --where can say
};

Conditions find_conditions(const Case& failing, const Declaration& declaration, const Probe& probe);

}  // namespace attncheck
