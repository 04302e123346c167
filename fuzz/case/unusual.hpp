#pragma once

#include "fuzz/case/case.hpp"
#include "fuzz/case/statement.hpp"

namespace attncheck {

constexpr double kTinyScale = 1e-3;  // no model's is smaller

// What the case has that a model would hardly give a kernel.
Statements unusual_inputs(const Case& c);

// Whether a view lies off the 16 bytes that vector loads need. Slices do, so it is not called unusual.
inline bool is_misaligned(const Case& c) { return c.align < 16; }

}  // namespace attncheck
