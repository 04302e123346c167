// Other computations that a kernel might be doing.
#pragma once

#include "fuzz/probe/evidence.hpp"
#include "fuzz/probe/misindexing.hpp"

namespace attncheck {

template <class Evidence>
struct Hypothesis {
  Statement what;
  // kPass if the results fit it within the bound, kFail if they refute it.
  std::function<Outcome(const Evidence&)> test;
  Statement family{};  // as in a Mistake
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

// Each list is in order of preference, and holds only what could matter up to the case's sizes. `output` is
// the first wrong one.
Mistakes usual_mistakes(const Case& c);
void add_position_mistakes(const Case& c, Mistakes& list);
// One input, or several that go together.
struct InputGroup {
  std::string_view name;
  std::vector<const Operand*> operands;
};
std::vector<InputGroup> input_groups(const Case& c);

// The usual ones, for the new keys alone or for the cached ones.
Mistakes mistakes_on_one_path(const Case& c);
// What a kernel might have kept from the call before, to which they refer.
Mistakes stale_inputs(const AttentionProblem& earlier);

// That the kernel makes the mistake in both passes, or in the backward one alone.
Hypothesis<AttentionEvidence> solves_instead(const Mistake& mistake);
Hypothesis<AttentionEvidence> differentiates_instead(const Mistake& mistake);

// What the kernel would return if the pass that gives `output` took `other` for its problem. Nothing if that
// has no finite result.
std::optional<PerOutput<Expected>> expected_instead(const AttentionEvidence& evidence, AttentionProblem other,
                                                    size_t output);

// The steps of a backward pass that take another problem's tensors.
enum class Steps : uint8_t { kAll, kLastProducts, kAllButDelta };
// Whether the wrong gradients are then right.
Outcome gradients_are_of(const AttentionEvidence& evidence, const AttentionProblem& other, Steps steps);
// The same, if each query takes K or V or both from the key that is named for it.
Outcome gradients_take_keys(const AttentionEvidence& evidence, const Misindexing& misindexing, bool of_k,
                            bool of_v);

// The same, if what each query adds to dK and dV goes to the key that is named for it.
Outcome gradients_go_to_keys(const AttentionEvidence& evidence, const Misindexing& misindexing);

// Changes the scales of quantised tensors, whose real values follow.
void with_same_codes(AttentionProblem& problem, const std::function<void()>& change_scales);
// As reindex, but under other scales the codes stay.
void misindex(const Operand& operand, AttentionProblem& problem, size_t axis,
              const std::function<Index(Index)>& source);

// That each element of one output, and its bound, is what `change` makes of them. n counts the elements.
Hypothesis<AttentionEvidence> returns_instead(
    Statement what, size_t output,
    std::function<void(const AttentionEvidence&, size_t n, double& exact, double& bound)> change);

AttentionHypotheses gradient_hypotheses(const Case& c);
AttentionHypotheses result_hypotheses(const Case& c, const Conventions& declared, size_t output);
// These are many, and are tried only if none of those fits.
// Where another mask accounts for the results, `of_mask` leaves out Q, K, V and dO.
AttentionHypotheses index_hypotheses(const Case& largest, size_t output, bool of_mask);
// That an input is rounded, or is read as zeros in some region.
AttentionHypotheses spoilt_inputs(const Case& largest, size_t output);
// Those with a factor that is estimated from the evidence.
AttentionHypotheses fitted_hypotheses(const std::vector<AttentionEvidence>& failing, size_t output);

std::vector<Hypothesis<RopeEvidence>> rope_hypotheses(const Case& c);
// Those of rope_hypotheses that differ in more than a rounding.
std::vector<Hypothesis<RopeEvidence>> other_rotations(const Case& c);

// Whether one gradient is that of a backward pass with this mask, [B, H, Sq, Sk].
Outcome gradient_fits_mask(const AttentionEvidence& evidence, size_t output, const Tensor<uint8_t>& visible);

}  // namespace attncheck
