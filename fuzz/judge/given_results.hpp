// Judges the results that came with a user's own tensors, by the probable bound, within a limit on the work.
#pragma once

#include "fuzz/case/given_call.hpp"
#include "fuzz/judge/judge.hpp"

namespace attncheck {

// Limits on the pairs of a query and a key that are judged, over all heads.
constexpr Index kWatchedPairs = Index{1} << 24, kReplayedPairs = Index{1} << 31;
constexpr Index kAllPairs = std::numeric_limits<Index>::max();

struct JudgedCall {
  // Of a call that was judged in parts, it has the options, the sampled rows, and tensors without columns.
  AttentionProblem problem;
  PerOutput<Expected> expected{};
  Results results{};  // empty where a result could not be judged, and zero where a part of one was not
  Verdict verdict{};
};

// Some batch rows, KV heads and queries of a call, as a problem that has the same results. The queries keep
// their positions. Results that are sums over what was left out are empty.
JudgedCall part_of(const GivenCall& call, Picks picks);

JudgedCall judge_given(const GivenCall& call, const Conventions& conventions, Index most_pairs, int threads);

}  // namespace attncheck
