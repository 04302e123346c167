// Other conventions and roundings that a kernel's results might follow.
#include <fmt/format.h>

#include <cmath>

#include "fuzz/diagnosis/evidence.hpp"

namespace attncheck {
namespace {

using Evidence = AttentionEvidence;

Hypothesis<Evidence> follows_instead(std::string text, std::function<void(Conventions&)> change) {
  return {std::move(text), [change = std::move(change)](const Evidence& evidence) {
            Conventions other = evidence.conventions;
            change(other);
            return judge_attention(evidence.problem, expect(evidence.problem, other, evidence.results.lse),
                                   evidence.results)
                .outcome;
          }};
}

// The hypothesis that each element of one output, and its bound, is what `change` makes of them.
Hypothesis<Evidence> returns_instead(
    std::string text, size_t output,
    std::function<void(const Evidence&, double& exact, double& bound)> change) {
  return {std::move(text), [output, change = std::move(change)](const Evidence& evidence) {
            PerOutput<Expected> other = evidence.expected;
            Expected& changed = *each_output(other)[output];
            for (size_t n = 0; n < changed.exact.values().size(); ++n)
              change(evidence, changed.exact.values()[n], changed.bound.values()[n]);
            Results judged = evidence.results;
            for (size_t later = output + 1; later < kOutputNames.size(); ++later)
              *each_output(judged)[later] = {};
            return judge_attention(evidence.problem, other, judged).outcome;
          }};
}

// Errors that all point toward zero are what tells truncation from any other loss of precision.
Hypothesis<Evidence> truncates(size_t output) {
  const auto shifted =
      returns_instead("", output, [](const Evidence& evidence, double& exact, double& bound) {
        exact -= std::copysign(rounding_error(evidence.problem.dtype, std::abs(exact) + bound), exact);
      });
  return {fmt::format(
              "{} errs toward zero, as if it or the weights in it were truncated, not rounded to nearest.",
              kOutputNames[output]),
          [output, shifted](const Evidence& evidence) {
            constexpr Index kFewestElements = 64;
            const Outcome fit = shifted.test(evidence);
            const std::span got = each_output(evidence.results)[output]->values();
            const std::span exact = each_output(evidence.expected)[output]->exact.values();
            if (fit != Outcome::kPass) return fit;
            if (std::ssize(got) < kFewestElements || got.size() != exact.size())
              return Outcome::kInconclusive;
            Index smaller = 0;
            for (size_t n = 0; n < got.size(); ++n) smaller += std::abs(got[n]) <= std::abs(exact[n]) ? 1 : 0;
            return 4 * smaller >= 3 * std::ssize(got) ? Outcome::kPass : Outcome::kInconclusive;
          }};
}

void add_lse_hypotheses(AttentionHypotheses& list) {
  constexpr size_t kLse = 1;
  list.push_back(
      follows_instead("LSE is in the other base, 2 for e or e for 2. If that is meant, declare lse_base.",
                      [](Conventions& other) { other.lse_in_base_2 = !other.lse_in_base_2; }));
  list.push_back(follows_instead(
      "The LSE of an empty row is not the declared infinity. If that is meant, declare empty_lse any.",
      [](Conventions& other) { other.empty_lse = EmptyLse::kAny; }));
  list.push_back({"LSE is rounded to the input type.", [](const Evidence& evidence) {
                    const DType type = evidence.problem.dtype;
                    const bool narrow = std::ranges::all_of(
                        evidence.results.lse.values(), [&](float lse) { return round_to(type, lse) == lse; });
                    const auto rounded = [type](const Evidence&, double& exact, double& bound) {
                      if (std::isfinite(exact)) bound += rounding_error(type, std::abs(exact) + bound);
                    };
                    return narrow ? returns_instead("", kLse, rounded).test(evidence) : Outcome::kFail;
                  }});
}

}  // namespace

AttentionHypotheses result_hypotheses(const Case& c, size_t first_wrong_output) {
  const size_t output = first_wrong_output;
  AttentionHypotheses list;
  if (output == 1) {
    add_lse_hypotheses(list);
    return list;
  }
  list.push_back(follows_instead("An empty row is the mean of V. If that is meant, declare empty_rows mean.",
                                 [](Conventions& other) { other.model.empty_rows = EmptyRows::kMean; }));
  list.push_back(follows_instead("An empty row is zero. If that is meant, declare empty_rows zero.",
                                 [](Conventions& other) { other.model.empty_rows = EmptyRows::kZero; }));
  list.push_back(truncates(output));

  const auto add_factor = [&](const char* text, double (*factor)(const AttentionProblem&)) {
    list.push_back(returns_instead(fmt::format("{} {}.", kOutputNames[output], text), output,
                                   [=](const Evidence& evidence, double& exact, double& bound) {
                                     exact *= factor(evidence.problem);
                                     bound *= std::abs(factor(evidence.problem));
                                   }));
  };
  add_factor("has the wrong sign", [](const AttentionProblem&) { return -1.0; });
  add_factor("is twice too large", [](const AttentionProblem&) { return 2.0; });
  add_factor("lacks the factor of the scale",
             [](const AttentionProblem& p) { return p.scale == 0 ? 1.0 : 1.0 / p.scale; });
  add_factor("is multiplied by the scale once too often",
             [](const AttentionProblem& p) { return double{p.scale}; });
  if (c.mesh > 1) {
    add_factor("is divided by the number of ranks: averaged, not summed",
               [](const AttentionProblem& p) { return 1 / static_cast<double>(p.mesh); });
    add_factor("is multiplied by the number of ranks",
               [](const AttentionProblem& p) { return static_cast<double>(p.mesh); });
  }
  if (c.kv_heads != c.heads) {
    add_factor("is averaged over the query heads of a group, not summed",
               [](const AttentionProblem& p) { return 1 / static_cast<double>(p.group()); });
  }
  return list;
}

AttentionHypotheses precision_hypotheses(const Case& c) {
  AttentionHypotheses list;
  const auto add = [&](const char* name, bool Precision::*rounding) {
    list.push_back(
        follows_instead(name, [=](Conventions& other) { other.model.precision.*rounding = true; }));
  };
  add("q-scaled", &Precision::q_scaled);
  add("k-scaled", &Precision::k_scaled);
  add("scores", &Precision::scores);
  add("dp", &Precision::dp);
  add("partials", &Precision::partials);
  if (c.dtype == DType::kFp32) add("tf32", &Precision::tf32);
  return list;
}

}  // namespace attncheck
