// How long failures are still looked into after --time has run out.
#pragma once

#include <algorithm>

#include "fuzz/findings/investigator.hpp"

namespace attncheck {

// A failure that is like no finding gets this, since it would else be listed as it was seen.
constexpr Seconds kLongestOvertime{45};

// The workers that share the trials get the same work in all, however many they are. A run that is shorter
// than the longest overtime may go on until then, since its failures have had no time yet.
inline Seconds overtime(Seconds time, int sharing_workers) {
  constexpr Seconds kWork{128};
  return std::clamp(kWork / sharing_workers, kLongestOvertime - time, kLongestOvertime);
}

inline Deadline deadline_after(Clock::time_point end_of_time, Seconds overtime) {
  const auto later = [=](Seconds more) {
    return end_of_time + std::chrono::duration_cast<Clock::duration>(more);
  };
  return {later(overtime), later(1.5 * overtime)};
}

}  // namespace attncheck
