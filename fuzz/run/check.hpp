#pragma once

#include "fuzz/run/runner.hpp"

namespace attncheck {

struct CheckOptions {
  bool explain = false;     // probe a failure, and fill in the verdict's explanation
  bool peer_rules = false;  // also apply the pass rules of other suites
  int threads = 1;
  std::optional<Case> unshrunk{};  // for the explanation: the case in which the failure was first seen
};

// Builds the case's inputs, runs the kernel on them, and judges its results.
Verdict check_case(Runner& runner, const Case& c, const CheckOptions& options = {});

}  // namespace attncheck
