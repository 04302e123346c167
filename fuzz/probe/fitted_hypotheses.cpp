// Inputs, scores or results that are off by a factor that no list foresees.
#include "fuzz/case/feature.hpp"
#include "fuzz/probe/hypotheses.hpp"

namespace attncheck {
namespace {

using Evidence = AttentionEvidence;

// Puts a factor on one thing in a problem.
using Dial = std::function<void(AttentionProblem&, double factor)>;

void multiply_scores(AttentionProblem& p, double factor) {
  const Tensor<double> scores = scores_of(p).whole;
  add_to_scores(p, [&](auto... at) {
    // The bias must stay within float32.
    return std::abs(scores(at...)) < 1e30 ? (factor - 1) * scores(at...) : 0;
  });
}

std::optional<Expected> with_factor(const Evidence& piece, size_t output, const Dial& dial, double factor) {
  AttentionProblem other = piece.problem;
  dial(other, factor);
  std::optional<PerOutput<Expected>> expected = expected_instead(piece, std::move(other), output);
  return expected ? std::optional(std::move(*each_output(*expected)[output])) : std::nullopt;
}

// Gauss-Newton steps, on a few of the smaller pieces: a factor that is there shows in them.
double best_factor(std::span<const Evidence> failing, size_t output, const Dial& dial) {
  constexpr double kStep = 0x1p-7;
  double factor = 1;
  for (int round = 0; round < 8; ++round) {
    LeastSquares fit;
    for (const Evidence& piece : failing.first(std::min<size_t>(failing.size(), 8))) {
      const std::span got = each_output(piece.results)[output]->values();
      if (!piece.problem.sampled_rows.empty()) continue;
      const std::optional<Expected> here = with_factor(piece, output, dial, factor);
      const std::optional<Expected> further = with_factor(piece, output, dial, factor * (1 + kStep));
      if (!here || !further || here->exact.values().size() != got.size() || further->exact.empty()) continue;
      for (size_t n = 0; n < got.size(); ++n) {
        fit.add(got[n] - here->exact.values()[n],
                (further->exact.values()[n] - here->exact.values()[n]) / kStep, here->bound.values()[n]);
      }
    }
    factor *= std::clamp(1 + fit.multiple(), 0.5, 2.0);
    if (std::abs(fit.multiple()) < 1e-6) break;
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

// The scale and the softcap, and the tensors that hold numbers for the scores or for their gradients.
std::vector<std::pair<std::string_view, Dial>> input_dials(const Case& c) {
  std::vector<std::pair<std::string_view, Dial>> dials{
      {"scale", [](AttentionProblem& p, double factor) { p.scale *= static_cast<float>(factor); }}};
  if (c.softcap)
    dials.emplace_back(
        "softcap", [](AttentionProblem& p, double factor) { p.softcap = p.softcap.value_or(1) * factor; });
  for (const Feature* feature : features()) {
    const bool has_numbers =
        feature->kind == Feature::Kind::kWeights || feature->kind == Feature::Kind::kGradient;
    for (const Operand& operand : feature->operands) {
      if (!has_numbers || !feature->is_used(c) || operand.output) continue;
      dials.emplace_back(operand.name, [&operand](AttentionProblem& p, double factor) {
        change_values(operand, p, [=](float value) {
          return std::abs(value) < 1e30F ? static_cast<float>(value * factor) : value;
        });
      });
    }
  }
  return dials;
}

}  // namespace

AttentionHypotheses fitted_hypotheses(const std::vector<Evidence>& failing, size_t output) {
  // A free factor fits any few numbers.
  constexpr Index kFewestPieces = 4;
  AttentionHypotheses list;
  if (std::ssize(failing) < kFewestPieces) return list;

  // A factor within a few roundings of 1 is only the mean of some bias.
  const Case& c = failing.front().subject;
  const double factor = result_factor(failing, output), distance = std::abs(factor - 1);
  if (std::abs(factor) > 0x1p-20 && distance > std::max(3 * unit_roundoff(c.dtype), 0x1p-8) &&
      std::isfinite(factor)) {
    list.push_back(returns_instead({"result-times"_id, kOutputNames[output], factor}, output,
                                   [=](const Evidence&, size_t, double& exact, double& bound) {
                                     exact *= factor;
                                     bound *= (distance > 0x1p-5 ? 2 : 1.25) * std::abs(factor);
                                   }));
  }
  const auto count_wrong = [&](size_t one) {
    return std::ranges::count_if(failing, [=](const Evidence& piece) { return wrong_outputs(piece)[one]; });
  };
  const size_t fitted = is_gradient(output) ? output : kOutIndex;
  if (count_wrong(fitted) < kFewestPieces) return list;

  if (fitted == kOutIndex) {
    const double on_scores = best_factor(failing, fitted, multiply_scores);
    const Hypothesis<Evidence> of_scores{
        {std::abs(on_scores - 1) < 0.002 ? "inexact-constant"_id : "wrong-scale"_id, on_scores},
        [=](const Evidence& piece) {
          const std::optional<Expected> out = with_factor(piece, kOutIndex, multiply_scores, on_scores);
          return out ? judge_fit(piece.problem, {*out}, {piece.results.out}) : Outcome::kFail;
        }};
    list.push_back(of_scores);
    if (test_on(of_scores, failing) == Outcome::kPass) return list;
  }
  for (const auto& [name, dial] : input_dials(c)) {
    const double on_input = best_factor(failing, fitted, dial);
    if (!(std::abs(on_input - 1) > 0x1p-7) || on_input < 0x1p-7 || on_input > 0x1p7) continue;
    const Mistake mistake{{"input-times"_id, name, on_input},
                          [=, turn = dial](AttentionProblem& p) { turn(p, on_input); }};
    list.push_back(is_gradient(output) ? differentiates_instead(mistake) : solves_instead(mistake));
  }
  return list;
}

}  // namespace attncheck
