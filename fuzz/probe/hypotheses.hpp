// Other computations that a kernel might be doing.
#pragma once

#include "fuzz/probe/evidence.hpp"

namespace attncheck {

template <class Evidence>
struct Hypothesis {
  std::string text;
  // kPass if the results fit it within the bound, kFail if they refute it.
  std::function<Outcome(const Evidence&)> test;
  // What to do if it is meant, such as "declare lse_base=2".
  std::string remedy{};
  // What to say, once, if several with this text fit: they differ in a number that the results do not tell.
  std::string family{};
};

using AttentionHypotheses = std::vector<Hypothesis<AttentionEvidence>>;

// kFail if any evidence refutes the hypothesis, or else kPass if any supports it.
template <class Evidence>
Outcome test_on(const Hypothesis<Evidence>& hypothesis, const std::vector<Evidence>& evidence) {
  Outcome overall = Outcome::kInconclusive;
  for (const Evidence& piece : evidence) {
    const Outcome outcome = hypothesis.test(piece);
    if (outcome == Outcome::kFail) return outcome;
    if (outcome == Outcome::kPass) overall = outcome;
  }
  return overall;
}

// Another problem that the kernel might solve, in both passes or in the backward one alone.
struct OtherProblem {
  std::string text;
  std::function<void(AttentionProblem&)> change;
  std::string remedy{}, family{};
};

Hypothesis<AttentionEvidence> solves_instead(const OtherProblem& other);
Hypothesis<AttentionEvidence> differentiates_instead(const OtherProblem& other);

// Whether one gradient is that of a backward pass with this mask, [B, H, Sq, Sk].
Outcome gradient_fits_mask(const AttentionEvidence& evidence, size_t output, const Tensor<uint8_t>& visible);

// Each list is in order of preference, and holds only what could matter up to the case's sizes.
std::vector<OtherProblem> other_masks(const Case& c);
std::vector<OtherProblem> other_scores(const Case& c);
AttentionHypotheses gradient_hypotheses(const Case& c);
AttentionHypotheses result_hypotheses(const Case& c, const Conventions& declared, size_t first_wrong_output);
AttentionHypotheses stale_hypotheses(const AttentionProblem& earlier, size_t first_wrong_output);
std::vector<Hypothesis<RopeEvidence>> rope_hypotheses(const Case& c);
// Those of rope_hypotheses that differ in more than a rounding.
std::vector<Hypothesis<RopeEvidence>> other_rotations(const Case& c);

// It needs evidence with an LSE.
Hypothesis<AttentionEvidence> narrow_row_sum();

// Whether each row of dQ is right but for its Delta, or its LSE; "" if neither accounts for the errors.
std::string wrong_row_statistic(std::span<const AttentionEvidence> failing);

// Whether rounding Delta, or its products, to the input type accounts for most of the error of dQ.
bool shows_rounded_delta(std::span<const AttentionEvidence> failing);

// Hypotheses with a factor that is estimated from the evidence.
AttentionHypotheses fitted_hypotheses(const std::vector<AttentionEvidence>& failing,
                                      size_t first_wrong_output);

}  // namespace attncheck
