// Memory that a kernel has no business reading holds NaN. If zeros there make it pass, it does read it.
#pragma once

#include "fuzz/probe/evidence.hpp"
#include "fuzz/runner/runner.hpp"

namespace attncheck {

struct StrayRead {
  std::string text;        // "" if there is none
  bool of_output = false;  // the elements that look unwritten were written, with their own poison
};

// Both throw CutShort.
StrayRead find_stray_read(Runner& runner, std::span<const AttentionEvidence> failing);
StrayRead find_stray_read(Runner& runner, std::span<const RopeEvidence> failing);

}  // namespace attncheck
