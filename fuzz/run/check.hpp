#pragma once

#include "fuzz/run/runner.hpp"

namespace attncheck {

enum class Task : uint8_t {
  kJudge,
  kCall,  // call the kernel, and judge nothing
  // These two are a Timer's.
  kJudgeForTiming,
  kTime
};

struct CheckOptions {
  Task task = Task::kJudge;
  bool explain = false;     // probe a failure, and fill in the verdict's explanation
  bool draw = false;        // fill in a failure's pictures
  bool peer_rules = false;  // also apply the pass rules of other suites

  int threads = 1;
  std::optional<Case> unshrunk{};  // for the explanation: the case in which the failure was first seen
  std::string script{};            // where a Python kernel's worker is to write one that repeats the calls
  bool copy_source = false;        // into that script, which otherwise imports the kernel
};

// Builds the case's inputs, runs the kernel on them, and judges its results.
Verdict check_case(Runner& runner, const Case& c, const CheckOptions& options = {});

}  // namespace attncheck
