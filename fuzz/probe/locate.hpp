// Where the results are wrong, and in what way.
#pragma once

#include "fuzz/probe/evidence.hpp"

namespace attncheck {

struct Location {
  std::string text;        // empty if no judged element is wrong
  bool unwritten = false;  // all that is wrong was never written, which needs no further explanation
  bool poisoned = false;   // some of it has the bits that outputs start with
  bool only_empty_rows = false;
  bool only_signs = false;  // of zeros
};

// `zeroed` says that the outputs started at zero, and not poisoned.
Location locate(const AttentionEvidence& evidence, bool zeroed);
Location locate(const RopeEvidence& evidence, bool zeroed);

}  // namespace attncheck
