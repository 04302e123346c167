// What a finding quotes of all that a worker printed.
#pragma once

#include <string>
#include <string_view>

namespace attncheck {

// The end of `printed`, on one line. The frames of a native stack trace are left out: they follow the message
// that names the cause, and would crowd it out.
std::string last_output(std::string_view printed);

}  // namespace attncheck
