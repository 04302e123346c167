// Tells a machine that is short of memory from a kernel that asks for too much.
#pragma once

#include <string_view>

#include "fuzz/judge/verdict.hpp"
#include "fuzz/run/device.hpp"
#include "reference/case.hpp"

namespace attncheck {

// Whether an error message is one of those that a refused allocation gives.
bool tells_of_no_memory(std::string_view message);

// The size that such a message names, as those of NumPy, PyTorch and JAX do.
std::optional<double> bytes_asked_for(std::string_view message);

// Whether no way to compute the case takes that much.
bool is_absurd(double bytes, const Case& c);

// The verdict, or a skip if it blames the kernel for a shortage of memory.
Verdict unless_starved(Verdict verdict, const Case& c, const Device& device);

}  // namespace attncheck
