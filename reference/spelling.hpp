// Error messages about names.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace attncheck {

// The text in double quotes, shortened and escaped so that it stays on one line.
std::string in_quotes(std::string_view text);

// 'unknown field "head_dims"; did you mean "head_dim"?'
std::string unknown_name(std::string_view what, std::string_view name,
                         const std::vector<std::string_view>& known);

}  // namespace attncheck
