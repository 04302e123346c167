// What a diagnosis works from: problems, and what the kernel made of them.
#pragma once

#include <functional>

#include "fuzz/judge/judge.hpp"

namespace attncheck {

struct AttentionEvidence {
  Case subject;
  AttentionProblem problem;
  Conventions conventions;
  PerOutput<Expected> expected;
  Results results;
};

struct RopeEvidence {
  Case subject;
  RopeProblem problem;
  Tensor<float> out;
};

// Another computation that the kernel might be doing.
template <class Evidence>
struct Hypothesis {
  std::string text;
  // kPass if the results fit it within the bound, kFail if they refute it.
  std::function<Outcome(const Evidence&)> test;
};

using AttentionHypotheses = std::vector<Hypothesis<AttentionEvidence>>;

// Which outputs hold a wrong element, in the order of kOutputNames.
std::array<bool, kOutputNames.size()> wrong_outputs(const AttentionEvidence& evidence);

// Whether the kernel's out and LSE are those of `other`.
Outcome forward_fits(const AttentionEvidence& evidence, AttentionProblem other);

// The hypothesis that the kernel solves the problem as `change` leaves it.
Hypothesis<AttentionEvidence> solves_instead(std::string text, std::function<void(AttentionProblem&)> change);

// Each list is in order of preference, and holds only what could matter for the case.
AttentionHypotheses mask_hypotheses(const Case& c);
AttentionHypotheses score_hypotheses(const Case& c);
AttentionHypotheses gradient_hypotheses(const Case& c);
AttentionHypotheses result_hypotheses(const Case& c, size_t first_wrong_output);
AttentionHypotheses precision_hypotheses(const Case& c);
std::vector<Hypothesis<RopeEvidence>> rope_hypotheses(const Case& c);

// A copy of a tensor in which row (b, h, i) is the row that source(b, h, i) names.
template <class T, class Source>
Tensor<T> with_rows_from(const Tensor<T>& tensor, const Shape& shape, const Source& source) {
  Tensor<T> copy(shape);
  for_each_row(shape, [&](Index b, Index h, Index i) {
    const auto [from_b, from_h, from_i] = source(b, h, i);
    std::copy_n(tensor.row(from_b, from_h, from_i), shape[3], copy.row(b, h, i));
  });
  return copy;
}

// A copy in which every index along `axis` holds what index 0 does.
template <class T>
Tensor<T> with_first_repeated(const Tensor<T>& tensor, int axis) {
  return with_rows_from(tensor, tensor.shape(), [axis](Index b, Index h, Index i) {
    return std::array{axis == 0 ? 0 : b, axis == 1 ? 0 : h, axis == 2 ? 0 : i};
  });
}

// Drops every condition on visibility but a bias of -inf.
void remove_masks(AttentionProblem& problem);

// [B, H, Sq, Sk]: whether the query sees the key.
Tensor<uint8_t> visibility(const AttentionProblem& problem);

}  // namespace attncheck
