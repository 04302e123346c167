// The slips that one can make in writing an algorithm down.
#pragma once

#include "fuzz/probe/algorithm.hpp"

namespace attncheck {

// The likeliest come first. There are some hundreds of the first kind, and some ten thousands of the last.
enum class Slip : uint8_t { kOmitted, kMistaken, kAdded, kMovedFactor, kTwofold };
inline constexpr std::array kSlips{Slip::kOmitted, Slip::kMistaken, Slip::kAdded, Slip::kMovedFactor,
                                   Slip::kTwofold};

// Some of them have no meaning, and some change nothing.
void for_each_edit(const Algorithm& algorithm, Slip slip, const std::function<void(const Code&)>& visit);

// How that code differs from the algorithm's.
Statement edit_in(const Algorithm& algorithm, const Code& edited);

}  // namespace attncheck
