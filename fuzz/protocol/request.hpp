// Which kernel a worker is to load, and what it is to do with a case.
#pragma once

#include <string>

#include "fuzz/case/saved_call.hpp"

namespace attncheck {

struct KernelAddress {
  std::string library;
  std::string name;        // empty for the library's first kernel
  bool in_python = false;  // `library` is then a file or a module
};

enum class Task : uint8_t {
  kJudge,
  kCall,     // call the kernel, and judge nothing
  kMeasure,  // judge, and of wrong results give only the roundings that account for them, as the cause
  // These two are for bench and tune.
  kJudgeForTiming,
  kTime
};

struct CheckOptions {
  Task task = Task::kJudge;
  bool explain = false;     // probe a failure, and fill in the verdict's explanation
  bool draw = false;        // fill in a failure's pictures
  bool peer_rules = false;  // also apply the pass rules of other suites
  bool stays_near = false;  // explain from the plainest relatives alone, since others may meet a crash

  int threads = 1;
  std::optional<Case> unshrunk{};   // for the explanation: the case in which the failure was first seen
  std::string script{};             // where a Python kernel's worker is to write one that repeats the calls
  bool copy_source = false;         // into that script, which otherwise imports the kernel
  std::optional<SavedCall> call{};  // whose tensors the case takes
  std::string redeclared{};         // see fuzz/case/redeclaration.hpp
};

}  // namespace attncheck
