// Scores or results that are off by a factor that no list foresees.
#include <fmt/format.h>

#include "fuzz/probe/hypotheses.hpp"
#include "fuzz/probe/least_squares.hpp"

namespace attncheck {
namespace {

using Evidence = AttentionEvidence;

std::string factor_text(double factor) {
  const int digits = 2 + static_cast<int>(std::clamp(-std::log10(std::abs(factor - 1)), 1.0, 6.0));
  return fmt::format("{:.{}g}", factor, digits);
}

Expected out_with_scores_times(const Evidence& evidence, double factor) {
  AttentionProblem other = evidence.problem;
  other.d_out = {};
  set_scores(other, [=](const Terms& t) { return factor * t.score(); });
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

AttentionHypotheses fitted_hypotheses(const std::vector<Evidence>& failing, size_t first_wrong_output) {
  // A free factor fits any few numbers.
  constexpr size_t kFewestPieces = 4;
  const size_t output = first_wrong_output;
  AttentionHypotheses list;
  if (failing.size() < kFewestPieces) return list;

  // A factor within a few roundings of 1 is only the mean of some bias.
  const double factor = result_factor(failing, output);
  if (std::abs(factor) > 0x1p-20 && std::abs(factor - 1) > 0x1p-5) {
    list.push_back(
        {fmt::format("{} is {} times what it should be.", kOutputNames[output], factor_text(factor)),
         [=](const Evidence& evidence) {
           PerOutput<Expected> other = evidence.expected;
           Expected& changed = *each_output(other)[output];
           for (double& exact : changed.exact.values()) exact *= factor;
           for (double& bound : changed.bound.values()) bound *= 2 * std::abs(factor);
           Results judged{evidence.results.out, {}, {}, {}, {}};
           *each_output(judged)[output] = *each_output(evidence.results)[output];
           return judge_fit(evidence.problem, other, judged);
         }});
  }
  const auto out_is_wrong = [](const Evidence& piece) { return wrong_outputs(piece)[kOutIndex]; };
  if (is_gradient(output) || std::ranges::count_if(failing, out_is_wrong) < static_cast<Index>(kFewestPieces))
    return list;

  const double on_scores = score_factor(failing);
  list.push_back(
      {fmt::format("The scores are {} times what they should be, as from {}.", factor_text(on_scores),
                   std::abs(on_scores - 1) < 0.01 ? "an inexact constant such as log2(e)" : "a wrong scale"),
       [=](const Evidence& evidence) {
         return judge_fit(evidence.problem, {out_with_scores_times(evidence, on_scores), {}, {}, {}, {}},
                          {evidence.results.out, {}, {}, {}, {}});
       }});
  return list;
}

}  // namespace attncheck
