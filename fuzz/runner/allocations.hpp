// Tells a machine that is short of memory from a kernel that asks for too much.
#pragma once

#include "fuzz/case/case.hpp"
#include "fuzz/device/device.hpp"
#include "fuzz/protocol/verdict.hpp"

namespace attncheck {

// Whether no way to compute the case takes that much.
bool is_absurd(double bytes, const Case& c);

// The verdict, or a skip if it blames the kernel for a shortage of memory.
Verdict unless_starved(Verdict verdict, const Case& c, const Device& device);

}  // namespace attncheck
