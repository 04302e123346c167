// Draws a failure for the pages: where the errors lie, and which mask the kernel applies.
#pragma once

#include "fuzz/diagnosis/evidence.hpp"
#include "fuzz/run/runner.hpp"

namespace attncheck {

// Whether it is cheap to run the case once more, only to draw it.
bool worth_drawing(const Case& c);

// For each wrong output, error over bound in the head that holds its worst element.
std::vector<Picture> draw_errors(const AttentionEvidence& evidence);
std::vector<Picture> draw_errors(const RopeEvidence& evidence);

// The expected and the observed mask, of the first head in which they differ. Nothing if the probes would
// cost too much, or the kernel does not take them.
std::vector<Picture> draw_masks(Runner& runner, const AttentionEvidence& evidence);

}  // namespace attncheck
