// Scores or results that are off by a factor that no list foresees.
#include "fuzz/probe/hypotheses.hpp"

namespace attncheck {
namespace {

using Evidence = AttentionEvidence;

Expected out_with_scores_times(const Evidence& evidence, double factor) {
  AttentionProblem other = evidence.problem;
  other.d_out = {};
  const Tensor<double> scores = scores_of(other).whole;
  add_to_scores(other, [&](auto... at) {
    // The bias must stay within float32.
    return std::abs(scores(at...)) < 1e30 ? (factor - 1) * scores(at...) : 0;
  });
  return expect(other, evidence.conventions).out;
}

// Gauss-Newton steps, on the first few pieces: a factor that is there shows in them.
double score_factor(std::span<const Evidence> failing) {
  constexpr double kStep = 0x1p-7;
  double factor = 1;
  for (int round = 0; round < 6; ++round) {
    LeastSquares fit;
    for (const Evidence& piece : failing.first(std::min<size_t>(failing.size(), 6))) {
      if (!piece.problem.sampled_rows.empty()) continue;
      const Expected here = out_with_scores_times(piece, factor);
      const Expected further = out_with_scores_times(piece, factor + kStep);
      for (size_t n = 0; n < here.exact.values().size(); ++n) {
        fit.add(piece.results.out.values()[n] - here.exact.values()[n],
                (further.exact.values()[n] - here.exact.values()[n]) / kStep, here.bound.values()[n]);
      }
    }
    factor = std::clamp(factor + fit.multiple(), factor / 2, factor * 2);
  }
  return factor;
}

double result_factor(std::span<const Evidence> failing, size_t output) {
  LeastSquares fit;
  for (const Evidence& piece : failing) {
    const Expected& expected = *each_output(piece.expected)[output];
    const std::span got = each_output(piece.results)[output]->values();
    for (size_t n = 0; n < got.size() && got.size() == expected.exact.values().size(); ++n)
      fit.add(got[n], expected.exact.values()[n], expected.bound.values()[n]);
  }
  return fit.multiple();
}

}  // namespace

AttentionHypotheses fitted_hypotheses(const std::vector<Evidence>& failing, size_t output) {
  // A free factor fits any few numbers.
  constexpr Index kFewestPieces = 4;
  AttentionHypotheses list;
  if (std::ssize(failing) < kFewestPieces) return list;

  // A factor within a few roundings of 1 is only the mean of some bias.
  const double factor = result_factor(failing, output);
  if (std::abs(factor) > 0x1p-20 && std::abs(factor - 1) > 0x1p-5 && std::isfinite(factor)) {
    list.push_back(returns_instead({"result-times"_id, kOutputNames[output], factor}, output,
                                   [=](const Evidence&, size_t, double& exact, double& bound) {
                                     exact *= factor;
                                     bound *= 2 * std::abs(factor);
                                   }));
  }
  const auto out_is_wrong = [](const Evidence& piece) { return wrong_outputs(piece)[kOutIndex]; };
  if (is_gradient(output) || std::ranges::count_if(failing, out_is_wrong) < kFewestPieces) return list;

  const double on_scores = score_factor(failing);
  list.push_back({{std::abs(on_scores - 1) < 0.002 ? "inexact-constant"_id : "wrong-scale"_id, on_scores},
                  [=](const Evidence& evidence) {
                    return judge_fit(evidence.problem, {out_with_scores_times(evidence, on_scores)},
                                     {evidence.results.out});
                  }});
  return list;
}

}  // namespace attncheck
