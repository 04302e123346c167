// When a case fails: found by changing one field at a time.
#pragma once

#include <functional>

#include "fuzz/cases/declaration.hpp"

namespace attncheck {

// Whether the case fails in the same way; nothing if it cannot be told.
using Probe = std::function<std::optional<bool>(const Case&)>;

std::vector<std::string> find_conditions(const Case& failing, const Declaration& declaration,
                                         const Probe& probe);

}  // namespace attncheck
