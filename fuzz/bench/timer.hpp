// A worker's side of bench and tune. Each request names its whole case, so a fresh worker can take over.
#pragma once

#include "fuzz/bench/resident_tensors.hpp"
#include "fuzz/run/check.hpp"

namespace attncheck {

class Timer {
 public:
  explicit Timer(Runner& runner) : runner_(runner), resident_(runner.device()) {}

  // As check_case, with kJudgeForTiming and kTime too.
  Verdict check(const Case& c, const CheckOptions& options);

 private:
  // Some heads of a resident case. All launch configurations are held against them.
  struct Sample {
    std::optional<Case> subject;
    std::vector<Index> heads;
    std::vector<AttentionProblem> problems;
    std::vector<PerOutput<Expected>> expected;
  };

  Verdict judge_staged(const Case& c, int threads);
  Verdict time_staged(const Case& c, int threads);
  Verdict judge_resident(const Case& c, int threads);
  Verdict call_and_judge_sample(const Case& c, int threads);
  void choose_sample(const Case& c, int threads);
  Verdict time_resident(const Case& c, int threads);
  Verdict time_last_call(const Case& c);

  Runner& runner_;
  std::optional<Case> staged_;  // the runner's last call, if it is fit to be timed
  ResidentTensors resident_;
  Sample sample_;
};

// The heads, numbered through the batch, that are judged of a resident case: the first, the last, and others
// that change with the mask.
std::vector<Index> judged_heads(const Case& c);

}  // namespace attncheck
