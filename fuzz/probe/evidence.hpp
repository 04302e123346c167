// What a diagnosis works from: problems, and what the kernel made of them.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>

#include "fuzz/case/case.hpp"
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

// A shrunk case and the larger ones around it.
template <class Evidence>
struct Relatives {
  std::vector<Evidence> failing;  // in the same way; the first is the shrunk case
  std::vector<Evidence> passing;
  std::vector<Evidence> doubtful;  // failing, but perhaps by another fault
};

// So many rows are not all right by chance.
constexpr Index kSeveralRows = 8;

// Which outputs hold a wrong element, in the order of kOutputNames.
std::array<bool, kOutputNames.size()> wrong_outputs(const AttentionEvidence& evidence);
// kOutputNames.size() if none does.
size_t first_wrong_output(const AttentionEvidence& evidence);

// How many times its bound the largest error is; infinite for a result that is not finite.
double error_over_bound(const AttentionEvidence& evidence);
inline bool is_gross(const AttentionEvidence& piece) { return error_over_bound(piece) >= kGrossError; }
inline bool is_gross(const RopeEvidence& /*piece*/) { return true; }  // it is judged bit for bit

template <class Evidence>
bool any_gross(const std::vector<Evidence>& failing) {
  return std::ranges::any_of(failing, [](const Evidence& piece) { return is_gross(piece); });
}

// The verdict on `results` under a hypothesis. Where that has no bound, NaN would pass without being
// explained.
Outcome judge_fit(const AttentionProblem& problem, const PerOutput<Expected>& expected,
                  const Results& results);

// Whether the kernel's out and LSE are those of `other`.
Outcome forward_fits(const AttentionEvidence& evidence, AttentionProblem other);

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

// A head's index on the rank that Ulysses gives it to.
inline Index local_head(const AttentionProblem& p, Index h) { return h % ceil_div(p.q.heads(), p.mesh); }

template <class T>
Tensor<T> by_local_head(const AttentionProblem& p, const Tensor<T>& tensor) {
  return with_rows_from(tensor, tensor.shape(), [&](Index b, Index h, Index i) {
    return std::array{b, local_head(p, h), i};
  });
}

// Drops every condition on visibility but a bias of -inf.
void remove_masks(AttentionProblem& problem);

// [B, H, Sq, Sk]: whether the query sees the key.
Tensor<uint8_t> visibility(const AttentionProblem& problem);

// The parts of one score.
struct Terms {
  double dot, scale, cap, bias, slope, distance;

  double capped(double score) const { return cap > 0 ? cap * std::tanh(score / cap) : score; }
  double alibi() const { return slope * std::abs(distance); }
  double score() const { return capped(scale * dot) + bias - alibi(); }
};

Terms terms_of(const AttentionProblem& problem, Index b, Index h, Index i, Index n);

// [B, H, Sq, Sk], with -inf for a hidden key.
Tensor<double> visible_scores(const AttentionProblem& problem);

// Makes the scores of the visible keys what `score` says, through the bias.
void set_scores(AttentionProblem& problem, const std::function<double(const Terms&)>& score);

}  // namespace attncheck
