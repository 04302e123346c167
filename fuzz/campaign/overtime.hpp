// How long failures are still looked into after --time has run out.
#pragma once

#include <algorithm>

#include "fuzz/process/time_given.hpp"

namespace attncheck {

struct Overtime {
  Seconds shrinking;
  Seconds in_all;  // with the confirming and explaining of what is then shrunk
};

// The workers that share the trials get the same work in all, however many they are. A run that is shorter
// than the longest overtime may go on until then, since its failures have had no time yet.
inline Overtime overtime(Seconds time, int sharing_workers) {
  constexpr Seconds kWork{128}, kLongest{45};
  const Seconds shrinking = std::clamp(kWork / sharing_workers, kLongest - time, kLongest);
  return {shrinking, 1.5 * shrinking};
}

}  // namespace attncheck
