// Whether a failure follows from the number of heads in the whole batch, as a limit of a grid does.
#pragma once

#include <functional>
#include <string>

#include "fuzz/case/case.hpp"

namespace attncheck {

// The largest batch * heads that passes, if it is the same with all of them in the batch as in the heads.
// `fails` gives nothing for a case that cannot be judged.
std::optional<Index> head_count_limit(const Case& failing,
                                      const std::function<std::optional<bool>(const Case&)>& fails);

// That limit as a condition, and whether some conditions hold one. Then neither factor matters by itself.
std::string head_count_rule(Index limit);
bool has_head_count_rule(const std::vector<std::string>& size_rules);

}  // namespace attncheck
