// What a diagnosis works from: problems, and what the kernel made of them.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>

#include "fuzz/case/mistake.hpp"
#include "fuzz/judge/judge.hpp"

namespace attncheck {

struct AttentionEvidence {
  Case subject;
  AttentionProblem problem;
  Conventions conventions;
  PerOutput<Expected> expected;
  Results results;
  bool fits_wrong_rows_alone = false;  // so that the right rows refute no hypothesis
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

  void add(Relatives more) {
    std::ranges::move(more.failing, std::back_inserter(failing));
    std::ranges::move(more.passing, std::back_inserter(passing));
  }
};

struct Diagnosis {
  Statements lines;
  Statement cause;  // none if the lines name none

  Diagnosis() = default;
  Diagnosis(const Statement& named) : cause(named) {  // NOLINT(google-explicit-constructor)
    if (named) lines.push_back(named);
  }
};

inline Diagnosis without_cause(const Statement& line) {
  Diagnosis found;
  if (line) found.lines.push_back(line);
  return found;
}

// So many rows are not all right by chance.
constexpr Index kSeveralRows = 8;

// What a kernel may pass a number through, the coarsest first.
inline constexpr std::array kNarrowTypes{std::pair{DType::kE5m2, "E5M2"}, std::pair{DType::kE4m3, "E4M3"},
                                         std::pair{DType::kBf16, "BF16"}, std::pair{DType::kFp16, "FP16"}};

// What is read as one type, where a value was stored as another of the same size.
inline float read_as(DType read, DType stored, float value) {
  uint32_t bits = 0;
  encode(stored, {&value, 1}, &bits);
  decode(read, &bits, {&value, 1});
  return value;
}

using OutputSet = std::array<bool, kOutputs.size()>;

// Which outputs hold a wrong element.
OutputSet wrong_outputs(const AttentionEvidence& evidence);
// kOutputs.size() if none does.
size_t first_wrong_output(const AttentionEvidence& evidence);

// The number that each wrong element of that output is, if there is one.
std::optional<float> sole_wrong_value(std::span<const AttentionEvidence> failing, size_t output);

// The row of an output for each of its expected rows; empty if they correspond.
inline std::span<const Index> judged_rows(const AttentionProblem& problem, size_t output) {
  return has_query_rows(output) ? problem.sampled_rows : std::span<const Index>();
}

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

// Under `fits_wrong_rows_alone`, the rows that are right keep their own values and bounds.
void spare_right_rows(const AttentionEvidence& evidence, PerOutput<Expected>& other);

// Whether the kernel's out and LSE are those of `other`.
Outcome forward_fits(const AttentionEvidence& evidence, AttentionProblem other);

// A copy of a tensor in which row (b, h, i) is the row that source(b, h, i) names.
template <class Source>
Tensor<float> with_rows_from(const Tensor<float>& tensor, const Shape& shape, const Source& source) {
  Tensor<float> copy(shape);
  for_each_row(shape, [&](Index b, Index h, Index i) {
    const auto [from_b, from_h, from_i] = source(b, h, i);
    std::copy_n(tensor.row(from_b, from_h, from_i), shape[3], copy.row(b, h, i));
  });
  return copy;
}

// What a row's keys weigh together.
double total_weight(const Scores& scores, const Shape& row);

// Gives each query head a copy of the KV head that `kv_head` names.
void take_kv_heads(AttentionProblem& problem, const std::function<Index(Index)>& kv_head);

// The multiple of a direction that comes nearest to the errors, each measured in its bound.
struct LeastSquares {
  double along = 0, length = 0;

  void add(double error, double direction, double bound) {
    if (!(bound > 0) || !std::isfinite(error * direction)) return;
    along += error * direction / (bound * bound);
    length += direction * direction / (bound * bound);
  }
  double multiple() const { return length > 0 ? along / length : 0; }
};

}  // namespace attncheck
