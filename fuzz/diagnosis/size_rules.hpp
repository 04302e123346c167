// Puts into words which sizes fail.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "reference/tensor.hpp"

namespace attncheck {

using Scan = std::map<Index, bool>;  // whether each size fails

struct SizeRule {
  std::string text;
  std::function<bool(Index size, Index mesh)> holds{};  // empty for a mere threshold
};

// The plainest rule that agrees with every size tried; no text if all of them fail, or no rule does. A
// `faint` failure comes and goes with the luck of the values, so its least size is no exact limit.
SizeRule rule_for(std::string_view name, const Scan& scan, Index mesh, bool faint);

}  // namespace attncheck
