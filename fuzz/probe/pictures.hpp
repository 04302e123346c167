// Draws a failure for the pages: where the errors lie, and which mask the kernel applies.
#pragma once

#include "fuzz/probe/evidence.hpp"
#include "fuzz/runner/runner.hpp"

namespace attncheck {

// For each wrong output, error over bound in the head that holds its worst element.
std::vector<Picture> draw_errors(const AttentionEvidence& evidence);
std::vector<Picture> draw_errors(const RopeEvidence& evidence);
std::vector<Picture> draw_errors(const Case& c, const Results& results, const PerOutput<Expected>& expected);

// The expected and the observed mask, of the first head in which they differ. Nothing if the probes would
// cost too much, or the kernel does not take them.
std::vector<Picture> draw_masks(Runner& runner, const AttentionEvidence& evidence);

}  // namespace attncheck
