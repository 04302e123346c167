// Phrases that diagnoses share.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "reference/tensor.hpp"

namespace attncheck {

inline constexpr const char* kUnknownCause =
    "No other computation that attncheck knows fits these results, so the cause is unknown.";

inline constexpr const char* kBiasMisread = "The bytes of the bias are read as if they had Q's type.";

// Stands before a cause that the kernel does not show on every case.
inline constexpr std::string_view kWhereItFails = "Where it fails, this fits: ";

// The line of an explanation that names the cause, without the numbers of one case; "" if none does.
std::string cause_in(const std::vector<std::string>& explanation);

// "a", "a and b", "a, b and c".
std::string listed(const std::vector<std::string>& items, const char* conjunction = "and");

// "3", "32 to 63", "1, 4 and 9 to 12"; a long list is cut short.
std::string as_ranges(const std::set<Index>& numbers);

// "channel 32", "channels 32 to 63".
std::string named_ranges(std::string_view noun, const std::set<Index>& numbers);

}  // namespace attncheck
