#pragma once

#include <string_view>
#include <vector>

#include "reference/case.hpp"

namespace attncheck {

// What the case has that a model would hardly give a kernel, in words.
std::vector<std::string_view> unusual_inputs(const Case& c);

}  // namespace attncheck
