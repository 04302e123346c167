// Whether a failure follows from how the two lengths stand to each other, whatever they are.
#pragma once

#include <functional>

#include "fuzz/case/declaration.hpp"

namespace attncheck {

// A condition such as "q_len > kv_len" or "kv_len - q_len > 63"; "" if none agrees with every trial. `fails`
// gives nothing for a case that cannot be judged.
std::string length_order_rule(const Case& failing, const OpDeclaration& declared,
                              const std::function<std::optional<bool>(const Case&)>& fails);

}  // namespace attncheck
