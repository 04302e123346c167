// Puts into words which sizes fail.
#pragma once

#include <map>
#include <string>

#include "reference/tensor.hpp"

namespace attncheck {

using Scan = std::map<Index, bool>;  // whether each size fails

// The plainest rule that agrees with every size tried; "" if all of them fail, or no rule does. A `faint`
// failure comes and goes with the luck of the values, so its least size is no exact limit.
std::string rule_for(std::string_view name, const Scan& scan, Index mesh, bool faint);

}  // namespace attncheck
