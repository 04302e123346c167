// Diagnosis of RoPE on Q and K, and of merges.
#pragma once

#include "fuzz/judge/elementwise.hpp"
#include "fuzz/probe/evidence.hpp"
#include "fuzz/probe/hypotheses.hpp"
#include "fuzz/probe/regions.hpp"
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

template <class Problem>
std::vector<Marks> marks_in(std::span<const Observed<Problem>> pieces, size_t output) {
  std::vector<Marks> marks;
  for (const Observed<Problem>& piece : pieces) {
    const PerOutput<Expected> expected = expect(piece.problem, piece.results);
    marks.push_back(
        marks_of(piece.subject, output, *each_output(piece.results)[output], *each_output(expected)[output]));
  }
  return marks;
}

// The verdict on one output alone.
Outcome judge_output(DType type, size_t output, Expected expected, const Results& results);

// Other rotations that a kernel might compute. The second list adds wrong indices, up to the largest case's
// sizes. With `where_wrong`, the elements that are right count for nothing.
std::vector<Hypothesis<RopeQkEvidence>> named_rotations(const Case& c, size_t output);
std::vector<Hypothesis<RopeQkEvidence>> misindexed_rotations(const Case& c, const Case& largest,
                                                             size_t output, bool where_wrong);

// `output` is the first wrong one.
Diagnosis rope_qk_causes(Runner& runner, const Relatives<RopeQkEvidence>& relatives, size_t output);
Diagnosis merge_causes(Runner& runner, const Relatives<MergeEvidence>& relatives, size_t output);
// What the LSEs of all the wrong rows have in common, if they do.
Statement kind_of_wrong_rows(const Relatives<MergeEvidence>& relatives);
// The rule for the positions that tokens are turned as.
Statement position_rule(std::span<const RopeQkEvidence> failing, size_t output);
// What the kernel kept from the call before.
Statement stale_rotation(const RopeQkEvidence& failure, const RopeQkProblem& earlier, size_t output);

// These call the kernel on probe inputs, and may throw CutShort.
// The partner, position or pair that a wrong channel really used.
Statement read_rotation_back(Runner& runner, std::span<const RopeQkEvidence> failing, size_t output);
// The factors on a channel and on its partner. Without `with_example`, only a rule for them.
Statement read_factors_back(Runner& runner, std::span<const RopeQkEvidence> failing, size_t output,
                            bool with_example);
// The rule for the angles, in a kernel that forms its own.
Statement read_angles_back(Runner& runner, std::span<const RopeQkEvidence> failing, size_t output);
// The rule for the frequencies, in a kernel that forms its own angles.
Statement read_frequency_rule_back(Runner& runner, std::span<const RopeQkEvidence> failing, size_t output);
// The weights of a merge, and what its results are made of.
Diagnosis read_merge_back(Runner& runner, std::span<const MergeEvidence> failing, size_t output);
// The frequency of a pair, in a kernel that forms its own angles.
Statement read_frequency_back(Runner& runner, const RopeQkEvidence& failure, size_t output);

// Probes keep a row's positions consecutive, since many kernels take only the first of them.
void count_positions_from(Index first, Index limit, RopeQkProblem& problem);
inline bool has_free_positions(const Case& c) {
  return c.positions != Positions::kNone && c.positions != Positions::kCounting;
}

}  // namespace attncheck
