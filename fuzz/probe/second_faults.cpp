#include "fuzz/probe/second_faults.hpp"

#include <map>

#include "fuzz/case/feature.hpp"
#include "fuzz/case/fields.hpp"
#include "fuzz/probe/causes.hpp"
#include "fuzz/probe/readback.hpp"
#include "fuzz/probe/rounding_probes.hpp"
#include "reference/bad_input.hpp"

namespace attncheck {
namespace {

// The roundings that kernels most often leave undeclared, and that exact inputs avoid.
constexpr std::array kPlainRoundings{&Precision::q_scaled, &Precision::scores,        &Precision::products,
                                     &Precision::dp,       &Precision::tf32,          &Precision::q_fp8,
                                     &Precision::p_fp8,    &Precision::p_fp8_unscaled};

AttentionEvidence with_roundings(AttentionEvidence piece, const Precision& added) {
  for (const auto flag : kPlainRoundings) piece.conventions.model.precision.*flag |= added.*flag;
  piece.expected = expect(piece.problem, piece.conventions, piece.results.lse);
  return piece;
}

AttentionEvidence with_plain_roundings(AttentionEvidence piece) {
  return with_roundings(
      std::move(piece),
      {.q_scaled = true, .scores = true, .dp = true, .tf32 = true, .p_fp8 = true, .q_fp8 = true});
}

// No computation fits a large, plainly wrong result by chance.
bool rules_out_chance(const std::vector<AttentionEvidence>& failing) {
  constexpr size_t kFewestPieces = 8;
  return failing.size() >= kFewestPieces && std::ranges::any_of(failing, [](const AttentionEvidence& piece) {
           const Case& c = piece.subject;
           return std::min({c.q_len, c.kv_len, c.head_dim}) >= 6 && is_gross(piece);
         });
}

}  // namespace

Case without_options(const Runner& runner, Case c) {
  for (const Feature* feature : features()) {
    Case without = c;
    feature->turn_off(without);
    if (is_declared(runner, canonical(without))) c = canonical(without);
  }
  c.kv_heads = c.heads;
  c.mesh = 1;
  return c;
}

bool may_have_second_fault(const Runner& runner, const Gatherer<AttentionEvidence>& gatherer,
                           const Case& refuting) {
  const Case plain = without_options(runner, refuting);
  const std::optional<AttentionEvidence> control = plain != refuting ? gatherer.observe(plain) : std::nullopt;
  return !control || gatherer.resemblance(*control) != Outcome::kPass;
}

AttentionHypotheses hypotheses_for(const std::vector<AttentionEvidence>& failing, size_t output) {
  const Case c = at_largest_sizes(failing);
  AttentionHypotheses all = result_hypotheses(c, failing.front().conventions, output);
  if (is_gradient(output)) std::ranges::move(gradient_hypotheses(c), std::back_inserter(all));
  std::ranges::transform(usual_mistakes(c), std::back_inserter(all),
                         is_gradient(output) ? differentiates_instead : solves_instead);
  return all;
}

// An undeclared rounding keeps a convention from fitting, so conventions get a second try with it allowed. So
// loose a bound fits a marginal error, or the failing relatives alone, by chance.
Diagnosis conventions_that_fit_roughly(AttentionHypotheses hypotheses,
                                       const Relatives<AttentionEvidence>& relatives) {
  Relatives<AttentionEvidence> loose;
  for (const AttentionEvidence& failure : relatives.failing) {
    AttentionEvidence piece = with_plain_roundings(failure);
    const bool fails = first_wrong_output(piece) < kOutputs.size();
    if (!fails && loose.failing.empty()) return {};
    (fails ? loose.failing : loose.passing).push_back(std::move(piece));
  }
  if (!any_gross(loose.failing)) return {};
  std::ranges::transform(relatives.passing, std::back_inserter(loose.passing), with_plain_roundings);
  std::erase_if(hypotheses, [](const auto& hypothesis) { return hypothesis.what.remedy.empty(); });
  Diagnosis found = causes_among(hypotheses, loose);
  if (!holds_everywhere(found)) return {};
  found.lines.emplace_back("fits-roughly"_id);
  return found;
}

// Ordinary values show a small mistake no better than the rounding beside it. These families avoid that.
Diagnosis mistake_beside_a_rounding(Runner& runner, const Relatives<AttentionEvidence>& relatives,
                                    size_t output, const Observe& observe) {
  constexpr Index kExactPieces = 12;
  const auto is_roomy = [](const AttentionEvidence& piece) {
    return std::min(piece.subject.kv_len, piece.subject.head_dim) >= 6;
  };
  const auto first_roomy = std::ranges::find_if(relatives.failing, is_roomy);
  const AttentionEvidence& roomy =
      first_roomy != relatives.failing.end() ? *first_roomy : relatives.failing.back();
  // A wide bound lets a wrong cause fit, so it gets only the roundings that the kernel shows.
  const Precision shown = applicable_part(roomy.problem, roundings_shown(runner, roomy));
  Relatives<AttentionEvidence> loose;
  const auto add = [&](const AttentionEvidence& given) {
    AttentionEvidence piece = with_roundings(given, shown);
    (first_wrong_output(piece) < kOutputs.size() ? loose.failing : loose.passing).push_back(std::move(piece));
  };
  Case c = roomy.subject;
  c = with_field(c, field_named("values"), std::string("two-levels"));
  for (c.seed = 1; c.seed <= kExactPieces; ++c.seed) {
    if (const std::optional<AttentionEvidence> piece = observe(c)) add(*piece);
  }
  for (const auto* pieces : {&relatives.failing, &relatives.passing}) std::ranges::for_each(*pieces, add);
  if (std::ssize(loose.failing) < kExactPieces / 3) return {};
  Diagnosis found = causes_among(hypotheses_for(loose.failing, output), loose);
  if (!holds_everywhere(found)) found = causes_among(fitted_hypotheses(loose.failing, output), loose);
  if (!holds_everywhere(found)) return {};
  found.lines.emplace_back("fits-roughly"_id);
  return found;
}

Statement sizes_with_mistake(const Hypothesis<AttentionEvidence>& mistake,
                             const Relatives<AttentionEvidence>& relatives) {
  std::vector<Extents> calls;
  std::vector<Measurement> measurements;
  for (const auto* pieces : {&relatives.failing, &relatives.passing}) {
    for (const AttentionEvidence& piece : *pieces) {
      if (pieces == &relatives.passing && mistake.test(piece) != Outcome::kFail) continue;
      measurements.push_back({calls.size(), pieces == &relatives.failing ? 1.0 : 0.0, 0, 0});
      calls.emplace_back(piece.subject, kForEachQuery, piece.problem.lse_shape());
    }
  }
  std::vector<Variable> variables;
  for (const CallSize& size : call_sizes(Numbers::kWhole))
    variables.push_back(
        {{"value"_id, size.name}, [&calls, size](size_t n) { return size.in(calls[n], 0); }, size.unit});
  // So few calls bear out no arithmetic.
  const Statements clauses = condition_for(variables, measurements);
  const auto is_arithmetic = [](const Statement::Value& side) {
    return std::holds_alternative<Statements>(side) && !std::get<Statements>(side).front().is("value"_id);
  };
  return clauses.size() == 1 && std::ranges::none_of(clauses[0].parameters, is_arithmetic)
             ? Statement("made-when"_id, clauses)
             : Statement();
}

Diagnosis two_mistakes(const std::vector<AttentionEvidence>& failing, size_t output) {
  constexpr int kMostTries = 3;
  int tries = 0;
  // Many a mistake fits the smallest cases, so those that account for the most come first.
  std::multimap<Index, Mistake, std::greater<>> by_fits;
  for (Mistake& mistake : usual_mistakes(at_largest_sizes(failing))) {
    const Hypothesis<AttentionEvidence> alone = solves_instead(mistake);
    if (alone.test(failing.front()) == Outcome::kPass)
      by_fits.emplace(std::ranges::count_if(
                          failing, [&](const auto& piece) { return alone.test(piece) != Outcome::kFail; }),
                      std::move(mistake));
  }
  if (by_fits.empty() || by_fits.begin()->first == std::ssize(failing)) return {};
  for (const auto& [fits, mistake] : by_fits) {
    const Hypothesis<AttentionEvidence> first = solves_instead(mistake);

    std::vector<AttentionEvidence> explained, rest;
    for (const AttentionEvidence& piece : failing) {
      if (piece.problem.sampled_rows.empty())
        (first.test(piece) != Outcome::kFail ? explained : rest).push_back(piece);
    }
    // Where out is right, a second mistake could only undo the first.
    const auto has_wrong_out = [](const AttentionEvidence& piece) { return wrong_outputs(piece)[kOutIndex]; };
    if (rest.size() < 2 || !rules_out_chance(explained) || std::ranges::none_of(rest, has_wrong_out))
      continue;
    if (++tries > kMostTries) break;
    try {
      for (AttentionEvidence& piece : rest) {
        piece.problem.d_out = piece.problem.d_lse = {};
        piece.results = {piece.results.out, piece.results.lse};
        mistake.change(piece.problem);
        piece.expected = expect(piece.problem, piece.conventions);
      }
    } catch (const BadInput&) {
      continue;  // the other computation has no finite result
    }
    const Relatives<AttentionEvidence> others{std::move(rest), {}, {}};
    Diagnosis second = causes_among(fitted_hypotheses(others.failing, output), others);
    if (!second.cause) second = causes_among(hypotheses_for(others.failing, output), others);
    if (!second.cause) continue;
    Diagnosis found = with_remedy(mistake.what, "");
    found.lines.emplace_back("and-on-larger-cases"_id, with_remedy(second.cause, ""));
    return found;
  }
  return {};
}

// In a kernel with several faults, a larger relative may run into another one, which would refute the true
// cause. So the case is grown again, only in those ways that an explanation of the shrunk case survives.
Diagnosis cause_among_several(Runner& runner, const Gatherer<AttentionEvidence>& gatherer,
                              const std::vector<AttentionEvidence>& failing, size_t output) {
  const AttentionEvidence& shrunk = failing.front();
  AttentionHypotheses left = hypotheses_for(failing, output);
  std::erase_if(left, [&](const auto& hypothesis) { return hypothesis.test(shrunk) != Outcome::kPass; });
  const auto has_two_faults = [&](const Relatives<AttentionEvidence>& relatives) {
    return rules_out_chance(relatives.failing) &&
           (relatives.doubtful.empty() ||
            may_have_second_fault(runner, gatherer, relatives.doubtful.front().subject));
  };
  Diagnosis causes;
  if (!left.empty()) {
    const Relatives relatives = gatherer.around(shrunk, [&](const AttentionEvidence& piece) {
      AttentionHypotheses fitting = left;
      std::erase_if(fitting,
                    [&](const auto& hypothesis) { return hypothesis.test(piece) == Outcome::kFail; });
      if (!fitting.empty()) left = fitting;
      return !fitting.empty();
    });
    if (has_two_faults(relatives)) causes = causes_among(left, relatives);
  }
  const auto is_masked_wrongly = [&](const AttentionEvidence& piece) {
    const std::optional<ObservedMask> mask = observe_mask(runner, piece);
    return mask && mask->fits;
  };
  if (causes.lines.empty() && !is_gradient(output) && is_masked_wrongly(shrunk)) {
    const Relatives relatives = gatherer.around(shrunk, is_masked_wrongly);
    if (has_two_faults(relatives)) causes = read_mask_back(runner, relatives.failing);
  }
  if (!causes.lines.empty()) causes.lines.emplace_back("not-on-large-cases"_id);
  return causes;
}

}  // namespace attncheck
