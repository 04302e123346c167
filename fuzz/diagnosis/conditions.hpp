// When a case fails: found by changing one field at a time.
#pragma once

#include "fuzz/diagnosis/trials.hpp"

namespace attncheck {

struct Conditions {
  std::vector<std::string> lines;
  std::string cause;  // if a condition gives the cause away; it is not among the lines
};

Conditions find_conditions(const Case& failing, const Declaration& declaration, const Probe& probe);

}  // namespace attncheck
