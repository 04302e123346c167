#pragma once

#include <stdexcept>

namespace attncheck {

// Something that the user gave is wrong. The text is one line that names the cause.
struct BadInput : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace attncheck
