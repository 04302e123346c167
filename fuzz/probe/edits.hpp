// The slips that one can make in writing an algorithm down.
#pragma once

#include "fuzz/probe/algorithm.hpp"

namespace attncheck {

// The likeliest come first. There are some hundreds of the first kind, and some ten thousands of the last.
enum class Slip : uint8_t { kOmitted, kMistaken, kAdded, kMovedFactor, kTwofold };
inline constexpr std::array kSlips{Slip::kOmitted, Slip::kMistaken, Slip::kAdded, Slip::kMovedFactor,
                                   Slip::kTwofold};

using Symbols = std::span<const Symbol>;

// Whether one might write the second in place of the first.
using Plausibility = std::function<bool(const Algorithm&, Symbols meant, Symbols written)>;

// Some of them have no meaning, and some change nothing. With `is_plausible`, no line is moved.
void for_each_edit(const Algorithm& algorithm, Slip slip, const Plausibility& is_plausible,
                   const std::function<void(const Code&)>& visit);

// How that code differs from the algorithm's.
Statement edit_in(const Algorithm& algorithm, const Code& edited);

}  // namespace attncheck
