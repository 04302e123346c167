#include "fuzz/probe/evidence.hpp"

#include "fuzz/judge/compare.hpp"
#include "reference/bad_input.hpp"

namespace attncheck {
namespace {

// Whether out and LSE differ by next to nothing of their bounds.
bool is_much_like(const PerOutput<Expected>& one, const PerOutput<Expected>& other) {
  return std::ranges::all_of(std::array{kOutIndex, kLseIndex}, [&](size_t output) {
    const Expected &a = *each_output(one)[output], &b = *each_output(other)[output];
    if (a.exact.shape() != b.exact.shape()) return false;
    for (size_t n = 0; n < a.exact.values().size(); ++n) {
      if (!within_bound(a.exact.values()[n], b.exact.values()[n], b.bound.values()[n] / 64)) return false;
    }
    return true;
  });
}

}  // namespace

OutputSet wrong_outputs(const AttentionEvidence& evidence) {
  OutputSet wrong{};
  for (size_t output = 0; output < wrong.size(); ++output) {
    const Tensor<float>& got = *each_output(evidence.results)[output];
    wrong[output] = !got.empty() && compare(got, *each_output(evidence.expected)[output],
                                            evidence.problem.dtype, judged_rows(evidence.problem, output))
                                            .wrong > 0;
  }
  return wrong;
}

size_t first_wrong_output(const AttentionEvidence& evidence) {
  const auto wrong = wrong_outputs(evidence);
  return static_cast<size_t>(std::ranges::find(wrong, true) - wrong.begin());
}

double error_over_bound(const AttentionEvidence& evidence) {
  const Verdict verdict = judge_attention(evidence.problem, evidence.expected, evidence.results);
  const double ratio = std::ranges::max(verdict.error_over_bound);
  // A bound of 0 leaves no ratio.
  return verdict.failed() && (verdict.failure == Failure::kNonFinite || ratio <= 1) ? kInfinity : ratio;
}

Outcome judge_fit(const AttentionProblem& problem, const PerOutput<Expected>& expected,
                  const Results& results) {
  for (size_t output = 0; output < kOutputNames.size(); ++output) {
    const std::span got = each_output(results)[output]->values();
    if (output != kLseIndex && std::ranges::any_of(got, [](float value) { return std::isnan(value); }))
      return Outcome::kFail;
  }
  return judge_attention(problem, expected, results).outcome;
}

void spare_right_rows(const AttentionEvidence& evidence, PerOutput<Expected>& other) {
  for (size_t output = 0; output < kOutputs.size() && evidence.fits_wrong_rows_alone; ++output) {
    const Tensor<float>& got = *each_output(evidence.results)[output];
    const Expected& own = *each_output(evidence.expected)[output];
    Expected& changed = *each_output(other)[output];
    if (got.shape() != own.exact.shape() || got.shape() != changed.exact.shape()) continue;
    for_each_row(got.shape(), [&](Index b, Index h, Index i) {
      for (Index c = 0; c < got.columns(); ++c) {
        if (!within_bound(got(b, h, i, c), own.exact(b, h, i, c), own.bound(b, h, i, c))) return;
      }
      std::copy_n(own.exact.row(b, h, i), got.columns(), changed.exact.row(b, h, i));
      std::copy_n(own.bound.row(b, h, i), got.columns(), changed.bound.row(b, h, i));
    });
  }
}

Outcome forward_fits(const AttentionEvidence& evidence, AttentionProblem other) {
  other.d_out = {};
  try {
    PerOutput<Expected> expected = expect(other, evidence.conventions);
    spare_right_rows(evidence, expected);
    const Outcome fit = judge_fit(other, expected, {evidence.results.out, evidence.results.lse});
    // The same results under a wider bound explain nothing.
    if (fit != Outcome::kFail && is_much_like(expected, evidence.expected) &&
        first_wrong_output(evidence) <= kLseIndex)
      return Outcome::kFail;
    // Anything fits where there is no bound.
    const auto unbounded = [](const Expected& out) {
      return std::ranges::count_if(out.bound.values(), std::not_fn(has_bound));
    };
    return fit == Outcome::kPass && unbounded(expected.out) > unbounded(evidence.expected.out)
               ? Outcome::kInconclusive
               : fit;
  } catch (const BadInput&) {
    return Outcome::kFail;  // the other computation has no finite result
  }
}

std::optional<float> sole_wrong_value(std::span<const AttentionEvidence> failing, size_t output) {
  std::optional<float> value;
  for (const AttentionEvidence& piece : failing) {
    const std::span got = each_output(piece.results)[output]->values();
    const Expected& expected = *each_output(piece.expected)[output];
    for (size_t n = 0; n < got.size() && piece.problem.sampled_rows.empty(); ++n) {
      if (within_bound(got[n], expected.exact.values()[n], expected.bound.values()[n])) continue;
      if (got[n] != value.value_or(got[n])) return std::nullopt;
      value = got[n];
    }
  }
  return value;
}

double total_weight(const Scores& scores, const Shape& row) {
  double sum = 0;
  for (Index n = 0; n < scores.whole.columns(); ++n)
    sum += std::exp(scores.whole(row[0], row[1], row[2], n) - scores.lse(row[0], row[1], row[2], 0));
  return sum;
}

void take_kv_heads(AttentionProblem& p, const std::function<Index(Index)>& kv_head) {
  for (Tensor<float>* tensor : {&p.k, &p.v}) {
    *tensor = with_rows_from(*tensor, {tensor->batch(), p.q.heads(), tensor->rows(), tensor->columns()},
                             [&](Index b, Index h, Index n) {
                               return std::array{b, kv_head(h), n};
                             });
  }
}

}  // namespace attncheck
