// Diagnosis of RoPE on Q and K, and of merges.
#pragma once

#include "fuzz/judge/elementwise.hpp"
#include "fuzz/probe/evidence.hpp"
#include "fuzz/runner/runner.hpp"

namespace attncheck {

template <class Problem>
struct Observed {
  Case subject;
  Problem problem;
  Results results;
};

using RopeQkEvidence = Observed<RopeQkProblem>;
using MergeEvidence = Observed<MergeProblem>;

// Each element has few roundings, so nothing fits its bound by chance.
template <class Problem>
bool is_gross(const Observed<Problem>& /*piece*/) {
  return true;
}

// The case's tensors, under the kernel's conventions.
template <class Problem>
Problem problem_for(const Declaration& declaration, const Case& c);
template <>
RopeQkProblem problem_for(const Declaration& declaration, const Case& c);
template <>
MergeProblem problem_for(const Declaration& declaration, const Case& c);

// The first line says where the results are wrong, and the others why.
Diagnosis explain_elementwise(Runner& runner, RopeQkEvidence failure);
Diagnosis explain_elementwise(Runner& runner, MergeEvidence failure);

// The verdict on one output alone.
Outcome judge_output(DType type, size_t output, Expected expected, const Results& results);

// `output` is the first wrong one.
Diagnosis rope_qk_causes(Runner& runner, const Relatives<RopeQkEvidence>& relatives, size_t output);
Diagnosis merge_causes(const Relatives<MergeEvidence>& relatives);
// What the kernel kept from the call before.
Statement stale_rotation(const RopeQkEvidence& failure, const RopeQkProblem& earlier, size_t output);

// These call the kernel on probe inputs, and may throw CutShort.
// The partner, position or pair that a wrong channel really used.
Statement read_rotation_back(Runner& runner, std::span<const RopeQkEvidence> failing, size_t output);
// The frequency of a pair, in a kernel that forms its own angles.
Statement read_frequency_back(Runner& runner, const RopeQkEvidence& failure, size_t output);

// Probes keep a row's positions consecutive, since many kernels take only the first of them.
void count_positions_from(Index first, Index limit, RopeQkProblem& problem);
inline bool has_free_positions(const Case& c) {
  return c.positions != Positions::kNone && c.positions != Positions::kCounting;
}

}  // namespace attncheck
