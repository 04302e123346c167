// Users' text stays text: kernel names, paths and error messages pass through here on their way out.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace attncheck {

// With control characters written out, so that nothing in it can drive a terminal or break a line.
std::string printable(std::string_view text);

// One word of a POSIX shell command.
std::string shell_word(std::string_view text);

// 12345 as "12,345".
std::string with_commas(int64_t count);

}  // namespace attncheck
