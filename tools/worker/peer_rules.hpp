// The pass rules of other suites, for `attncheck score` to compare with. They decide no verdict.
#pragma once

#include "fuzz/judge/judge.hpp"

namespace attncheck {

constexpr std::array<const char*, 5> kPeerRuleNames{"allclose 1e-2", "allclose 2e-2", "allclose 2.5e-2",
                                                    "2x eager error", "NMSE 5e-4"};
constexpr uint32_t kAllPeerRules = (1U << kPeerRuleNames.size()) - 1;

// One bit for each rule that rejects the results. All rows must be judged.
uint32_t peer_rejections(const AttentionProblem& problem, const PerOutput<Expected>& expected,
                         const Results& results);
uint32_t peer_rejections(const RopeProblem& problem, const PerOutput<Expected>& expected,
                         const Results& results);

// Attention as a framework's eager mode computes it, with every intermediate tensor rounded to the input
// type.
Results eager_attention(const AttentionProblem& problem);

// Of the other operations, whose eager form is taken to be exact but for its last rounding.
uint32_t peer_rejections(DType type, const PerOutput<Expected>& expected, const Results& results);
template <class Problem>
uint32_t peer_rejections(const Problem& problem, const PerOutput<Expected>& expected,
                         const Results& results) {
  return peer_rejections(problem.dtype, expected, results);
}

}  // namespace attncheck
