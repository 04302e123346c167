#include "fuzz/probe/evidence.hpp"

#include <numeric>

#include "fuzz/judge/compare.hpp"
#include "reference/bad_input.hpp"
#include "reference/masks.hpp"

namespace attncheck {

std::array<bool, kOutputNames.size()> wrong_outputs(const AttentionEvidence& evidence) {
  std::array<bool, kOutputNames.size()> wrong{};
  for (size_t output = 0; output < wrong.size(); ++output) {
    const Tensor<float>& got = *each_output(evidence.results)[output];
    const auto rows = has_query_rows(output) ? evidence.problem.sampled_rows : std::span<const Index>();
    wrong[output] =
        !got.empty() &&
        compare(got, *each_output(evidence.expected)[output], evidence.problem.dtype, rows).wrong > 0;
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

Outcome forward_fits(const AttentionEvidence& evidence, AttentionProblem other) {
  other.d_out = {};
  try {
    const PerOutput<Expected> expected = expect(other, evidence.conventions);
    const Outcome fit = judge_fit(other, expected, {evidence.results.out, evidence.results.lse, {}, {}, {}});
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

void remove_masks(AttentionProblem& p) {
  p.causal = false;
  p.window_left = p.window_right = std::nullopt;
  p.q_segments = p.kv_segments = {};
  p.kv_lens.clear();
  p.mask = {};
}

Tensor<uint8_t> visibility(const AttentionProblem& p) {
  Tensor<uint8_t> visible({p.q.batch(), p.q.heads(), p.q.rows(), p.k.rows()});
  for_each_row(visible.shape(), [&](Index b, Index h, Index i) {
    visible_keys(p, b, h, i, {visible.row(b, h, i), static_cast<size_t>(visible.columns())});
  });
  return visible;
}

Terms terms_of(const AttentionProblem& p, Index b, Index h, Index i, Index n) {
  const float* q = p.q.row(b, h, i);
  return {std::inner_product(q, q + p.q.columns(), p.k.row(b, h / p.group(), n), 0.0, std::plus{},
                             std::multiplies<double>{}),
          p.scale,
          p.softcap.value_or(0),
          p.bias.empty() ? 0 : p.bias(b, h, i, n),
          p.alibi_slopes.empty() ? 0 : p.alibi_slopes[h],
          static_cast<double>(query_position(p, i) - key_position(p, n))};
}

Tensor<double> visible_scores(const AttentionProblem& p) {
  const Tensor<uint8_t> visible = visibility(p);
  Tensor<double> scores(visible.shape());
  for_each_row(scores.shape(), [&](Index b, Index h, Index i) {
    for (Index n = 0; n < scores.columns(); ++n)
      scores(b, h, i, n) = visible(b, h, i, n) != 0 ? terms_of(p, b, h, i, n).score() : -kInfinity;
  });
  return scores;
}

void set_scores(AttentionProblem& p, const std::function<double(const Terms&)>& score) {
  const Tensor<uint8_t> visible = visibility(p);
  Tensor<float> bias(visible.shape());
  for_each_row(bias.shape(), [&](Index b, Index h, Index i) {
    for (Index n = 0; n < bias.columns(); ++n) {
      const Terms terms = terms_of(p, b, h, i, n);
      const double rest = terms.capped(terms.scale * terms.dot) - terms.alibi();
      bias(b, h, i, n) = static_cast<float>(visible(b, h, i, n) != 0 ? score(terms) - rest : -kInfinity);
    }
  });
  p.bias = bias;
}

}  // namespace attncheck
