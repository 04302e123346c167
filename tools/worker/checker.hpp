// A worker's side of bench, tune and score. Each request names its whole case, so a fresh worker can take
// over.
#pragma once

#include "fuzz/worker/check.hpp"

namespace attncheck {

class ToolChecker {
 public:
  // As check_case, with the tasks and options that are the tools'.
  Verdict operator()(Runner& runner, const Case& c, const CheckOptions& options);

 private:
  Verdict judge_for_timing(Runner& runner, const Case& c, int threads);
  Verdict time(Runner& runner, const Case& c, int threads);

  // Both are without their launch configuration.
  std::optional<Case> staged_;  // the runner's last call, if it is fit to be timed
  std::optional<Case> built_for_;
  std::shared_ptr<BuiltCase> built_;  // which all configurations are held against
};

}  // namespace attncheck
