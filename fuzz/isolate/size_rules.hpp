// Finds the rule by which sizes fail.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "fuzz/case/statement.hpp"
#include "reference/tensor.hpp"

namespace attncheck {

using Scan = std::map<Index, bool>;  // whether each size fails

struct SizeRule {
  Statement what;
  std::function<bool(Index size, Index mesh)> holds{};  // empty for a mere threshold
  std::string where{};  // `holds` as it follows a field's name in --where, if it can be said so: "%64!=0"
  std::optional<Index> passes_from{};  // if the rule is an upper limit
};

// The plainest rule that agrees with every size tried; no statement if all of them fail, or no rule does.
// Where a failure `is_marginal`, it comes and goes with the luck of the values, so that size is no exact
// limit.
SizeRule rule_for(std::string_view name, const Scan& scan, Index mesh,
                  const std::function<bool(Index size)>& is_marginal);

}  // namespace attncheck
