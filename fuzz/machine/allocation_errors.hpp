// Reads the messages that libraries give when they are refused memory.
#pragma once

#include <optional>
#include <string_view>

namespace attncheck {

// Whether an error message is one of those that a refused allocation gives.
bool tells_of_no_memory(std::string_view message);

// The size that such a message names, as those of NumPy, PyTorch and JAX do.
std::optional<double> bytes_asked_for(std::string_view message);

}  // namespace attncheck
