// Verdicts on RoPE of Q and K, and on merges.
#pragma once

#include "fuzz/judge/judge.hpp"
#include "reference/merge.hpp"
#include "reference/rope_qk.hpp"

namespace attncheck {

// The outputs in the order in which they are judged: those of the forward pass come first.
inline constexpr std::array kElementwiseOutputs{kOutIndex,  kLseIndex, kQOutIndex,
                                                kKOutIndex, kDqIndex,  kDkIndex};

// What the results are held against. Where several are allowed bit for bit, it is the one that they have.
PerOutput<Expected> expect(const RopeQkProblem& problem, const Results& results);
PerOutput<Expected> expect(const MergeProblem& problem, const Results& results);

// Where a rotated tensor has a bound of 0, the sign of a zero counts too.
Verdict judge_elementwise(DType type, const PerOutput<Expected>& expected, const Results& results);

template <class Problem>
Verdict judge_elementwise(const Problem& problem, const Results& results) {
  return judge_elementwise(problem.dtype, expect(problem, results), results);
}

}  // namespace attncheck
