// Gates each launch configuration of a kernel, and times those that pass against the default.
#pragma once

#include "fuzz/campaign/campaign.hpp"
#include "tools/bench/result.hpp"

namespace attncheck {

struct TunePlan {
  Plan gate;  // without conditions or a time limit
  std::vector<std::string> suites{};
  std::vector<BenchCase> own_cases{};
  std::vector<Condition> where{};
  std::optional<Seconds> time{};  // for timing
  int rounds = 0;
};

struct TunedConfig {
  Index index = 0;
  std::string name;
  RunResult gate{};
  std::string dropped{};             // why, unless it stands
  std::optional<Finding> finding{};  // of the gate, or of a timed case
};

struct TuneResult {
  std::string kernel, device;
  std::vector<TunedConfig> configs;  // those that were gated; the default comes first
  BenchResult times;                 // of those that stand, and none if the default was dropped
  Index planned = 0;                 // cases to time
  std::vector<std::string> notes;    // what was moved or left out, and why
  double seconds = 0;
  std::string stopped_early;
  bool interrupted = false;
};

struct TuneObservers {
  Observers gate;  // its `interrupted` serves the timing too
  // After a configuration's gate, and again if a timed case drops it.
  std::function<void(const TunedConfig&)> judged = [](auto&&...) {};
  // After each timed case, with the time that all of them took.
  std::function<void(const TuneResult&, Seconds)> timed = [](auto&&...) {};
};

// Throws BadInput if the kernel has nothing to choose from, and Unavailable if it does not load or declares
// none of the cases.
TuneResult run_tune(const TunePlan& plan, const TuneObservers& observers = {});

ExitCode exit_code(const TuneResult& result);

}  // namespace attncheck
