#include "fuzz/probe/explain.hpp"

#include <fmt/format.h>

#include "fuzz/case/call_file.hpp"
#include "fuzz/case/fields.hpp"
#include "fuzz/case/priming.hpp"
#include "fuzz/inputs/inputs.hpp"
#include "fuzz/probe/causes.hpp"
#include "fuzz/probe/hypotheses.hpp"
#include "fuzz/probe/interventions.hpp"
#include "fuzz/probe/locate.hpp"
#include "fuzz/probe/one_call.hpp"
#include "fuzz/probe/precision.hpp"
#include "fuzz/probe/readback.hpp"
#include "fuzz/probe/refits.hpp"
#include "fuzz/probe/relatives.hpp"
#include "fuzz/probe/rounding_probes.hpp"
#include "fuzz/probe/signs.hpp"
#include "fuzz/protocol/errors.hpp"
#include "reference/masks.hpp"

namespace attncheck {
namespace {

// Larger cases would meet other stale state than this one did.
bool has_history(const Case& c) { return c.primed || c.calls > 1; }

Case earlier_call(const Case& c, const Runner& runner) {
  return c.primed ? priming_case(c, runner.declaration()) : c;
}

std::optional<RopeEvidence> observe_rope(Runner& runner, const Case& c) {
  return unless_cut_short(runner, [&]() -> std::optional<RopeEvidence> {
    if (!is_declared(runner, c)) return std::nullopt;
    RopeEvidence piece{c, build_rope(c), {}};
    piece.out = runner.rope(c, piece.problem).results.out;
    return piece;
  });
}

bool holds_everywhere(const Diagnosis& found) {
  return found.cause && !found.lines[0].is("where-it-fails"_id);
}

void append(Diagnosis& found, Diagnosis more) {
  if (!found.cause) found.cause = std::move(more.cause);
  std::ranges::move(more.lines, std::back_inserter(found.lines));
}

// The shrunk case, with the largest sizes that its relatives have.
Case at_largest_sizes(const std::vector<AttentionEvidence>& failing) {
  Case c = failing.front().subject;
  for (const AttentionEvidence& piece : failing) {
    for (Index Case::*size : {&Case::q_len, &Case::kv_len, &Case::head_dim, &Case::v_head_dim})
      c.*size = std::max(c.*size, piece.subject.*size);
  }
  return c;
}

void add_mistakes(const Mistakes& mistakes, size_t output, AttentionHypotheses& list) {
  std::ranges::transform(mistakes, std::back_inserter(list),
                         is_gradient(output) ? differentiates_instead : solves_instead);
}

AttentionHypotheses hypotheses_for(const std::vector<AttentionEvidence>& failing, size_t output) {
  const Case c = at_largest_sizes(failing);
  AttentionHypotheses all = result_hypotheses(c, failing.front().conventions, output);
  if (is_gradient(output)) std::ranges::move(gradient_hypotheses(c), std::back_inserter(all));
  add_mistakes(usual_mistakes(c), output, all);
  return all;
}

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

Statement stale_cause(const Runner& runner, const AttentionEvidence& failure, size_t output) {
  const AttentionProblem earlier = build_attention(earlier_call(failure.subject, runner));
  const PerOutput<Expected> before = expect(earlier, failure.conventions);
  const Expected& kept = *each_output(before)[output];
  AttentionHypotheses list;
  if (kept.exact.shape() == each_output(failure.expected)[output]->exact.shape()) {
    list.push_back(returns_instead({"added-to-earlier"_id, kOutputNames[output]}, output,
                                   [&](const AttentionEvidence&, size_t n, double& exact, double& bound) {
                                     exact += kept.exact.values()[n];
                                     bound += kept.bound.values()[n] +
                                              rounding_error(earlier.dtype, std::abs(exact));
                                   }));
  }
  add_mistakes(stale_inputs(earlier), output, list);
  const auto fitting = std::ranges::find_if(
      list, [&](const auto& hypothesis) { return hypothesis.test(failure) == Outcome::kPass; });
  return fitting == list.end() ? Statement() : fitting->what;
}

// No computation fits a large, plainly wrong result by chance.
bool rules_out_chance(const std::vector<AttentionEvidence>& failing) {
  constexpr size_t kFewestPieces = 8;
  return failing.size() >= kFewestPieces && std::ranges::any_of(failing, [](const AttentionEvidence& piece) {
           const Case& c = piece.subject;
           return std::min({c.q_len, c.kv_len, c.head_dim}) >= 6 && is_gross(piece);
         });
}

// The same for a kernel that may take one query only.
bool bears_many_guesses(const std::vector<AttentionEvidence>& failing) {
  return failing.size() >= 4 && std::ranges::any_of(failing, [](const AttentionEvidence& piece) {
           const Case& c = piece.subject;
           return std::min({c.batch * c.heads * c.q_len, c.kv_len, c.head_dim}) >= 6 && is_gross(piece);
         });
}

// In a kernel with several faults, a larger relative may run into another one, which would refute the true
// cause. So the case is grown again, only in those ways that an explanation of the shrunk case survives.
Diagnosis cause_among_several(Runner& runner, const Gatherer<AttentionEvidence>& gatherer,
                              const std::vector<AttentionEvidence>& failing, size_t output) {
  const AttentionEvidence& shrunk = failing.front();
  AttentionHypotheses left = hypotheses_for(failing, output);
  std::erase_if(left, [&](const auto& hypothesis) { return hypothesis.test(shrunk) != Outcome::kPass; });
  Diagnosis causes;
  if (!left.empty()) {
    const Relatives relatives = gatherer.around(shrunk, [&](const AttentionEvidence& piece) {
      AttentionHypotheses fitting = left;
      std::erase_if(fitting,
                    [&](const auto& hypothesis) { return hypothesis.test(piece) == Outcome::kFail; });
      if (!fitting.empty()) left = fitting;
      return !fitting.empty();
    });
    if (rules_out_chance(relatives.failing)) causes = causes_among(left, relatives);
  }
  const auto is_masked_wrongly = [&](const AttentionEvidence& piece) {
    const std::optional<ObservedMask> mask = observe_mask(runner, piece);
    return mask && mask->fits;
  };
  if (causes.lines.empty() && !is_gradient(output) && is_masked_wrongly(shrunk)) {
    const Relatives relatives = gatherer.around(shrunk, is_masked_wrongly);
    if (rules_out_chance(relatives.failing)) causes = read_mask_back(runner, relatives.failing);
  }
  if (!causes.lines.empty()) causes.lines.emplace_back("second-fault"_id);
  return causes;
}

bool is_rounded_lse(const Statement& cause) {
  return cause == Statement("rounded"_id, "lse") || cause.is("backward-lse-rounded"_id);
}

// Each way is tried only if those before it have found nothing: they go from exact fits to mere signs.
Diagnosis attention_causes(Runner& runner, const Gatherer<AttentionEvidence>& gatherer,
                           const Relatives<AttentionEvidence>& relatives, size_t output,
                           const std::optional<Case>& unshrunk) {
  const std::vector<AttentionEvidence>& failing = relatives.failing;
  const bool forward = !is_gradient(output);
  const Observe observe = [&](const Case& c) { return observe_attention(runner, c); };
  const AttentionHypotheses hypotheses = hypotheses_for(failing, output);
  Diagnosis found = causes_among(hypotheses, relatives);
  if (!found.cause) found = conventions_that_fit_roughly(hypotheses, relatives);
  const auto otherwise = [&](bool applies, const std::function<Diagnosis()>& way) {
    if (applies && found.lines.empty()) found = unless_cut_short(runner, way);
  };
  // These need no further call, so they also serve after a probe has made the kernel fault.
  const auto or_by_fitting = [&](bool applies, const std::function<Diagnosis()>& way) {
    if (applies && found.lines.empty()) found = way();
  };
  const auto in_this_pass = [&](const Statement& mistake) {
    return mistake && !forward ? Statement("in-backward"_id, mistake) : mistake;
  };
  const auto among = [&](const Mistakes& mistakes) {
    AttentionHypotheses list;
    add_mistakes(mistakes, output, list);
    const Diagnosis fitting = bears_many_guesses(failing) ? causes_among(list, relatives) : Diagnosis();
    return holds_everywhere(fitting) ? fitting : Diagnosis();
  };
  or_by_fitting(true, [&] { return in_this_pass(misplaced_queries(failing, output)); });
  if (found.lines.empty() || (forward && !holds_everywhere(found))) {
    const Diagnosis mask = unless_cut_short(runner, [&] {
      return forward ? read_mask_back(runner, failing) : read_gradient_mask_back(runner, failing);
    });
    if (!mask.lines.empty() && !has_exact_rules(mask)) {
      or_by_fitting(true, [&] { return in_this_pass(miscounted(failing, output)); });
      or_by_fitting(true, [&] { return in_this_pass(misindexed_input(failing, output)); });
      or_by_fitting(true, [&] { return among(token_index_mistakes(at_largest_sizes(failing))); });
      or_by_fitting(true, [&] { return among(mistakes_on_some_keys(at_largest_sizes(failing))); });
    }
    append(found, mask);
  }
  otherwise(forward, [&] { return read_padding_back(runner, failing); });
  or_by_fitting(true, [&] { return misplaced_results(failing, output); });
  or_by_fitting(true, [&] { return in_this_pass(misindexed_input(failing, output)); });
  or_by_fitting(output == kLseIndex, [&] { return wrong_lse_formula(failing); });
  otherwise(forward, [&] { return read_bias_type_back(runner, failing); });
  otherwise(forward, [&] { return read_codes_back(runner, failing); });
  otherwise(forward, [&] { return overflow_of_values(runner, failing); });
  otherwise(true, [&] {
    return hazard_behind(relatives, output, [&](const ProblemChange& change) {
      return passes_after(runner, std::span(failing).first(1), change);
    });
  });
  or_by_fitting(true, [&] { return causes_among(fitted_hypotheses(failing, output), relatives); });
  or_by_fitting(true, [&] { return in_this_pass(miscounted(failing, output)); });
  or_by_fitting(true, [&] { return among(token_index_mistakes(at_largest_sizes(failing))); });
  or_by_fitting(forward, [&] { return among(mistakes_on_some_keys(at_largest_sizes(failing))); });
  const auto roundings = [&] {
    // A shrunk case is often the most marginal failure, so a looser model must also cover the unshrunk one.
    std::vector<AttentionEvidence> all = failing;
    std::optional<AttentionEvidence> original =
        unshrunk && small_enough(*unshrunk) ? observe(*unshrunk) : std::nullopt;
    if (original && first_wrong_output(*original) < kOutputs.size()) all.push_back(std::move(*original));
    return undeclared_roundings(runner, std::move(all), observe);
  };
  if (is_rounded_lse(found.cause)) append(found, unless_cut_short(runner, roundings));
  otherwise(true, roundings);
  otherwise(forward, [&] { return misplaced_scales(runner, failing); });
  otherwise(forward, [&] { return read_unequal_weights_back(runner, failing); });
  or_by_fitting(true, [&] {
    return in_this_pass(mistake_in_wrong_rows(failing, output, usual_mistakes(at_largest_sizes(failing))));
  });
  otherwise(true, [&] { return cause_among_several(runner, gatherer, failing, output); });
  otherwise(true, [&] { return mistake_beside_a_rounding(runner, relatives, output, observe); });
  otherwise(forward, [&] { return read_weights_back(runner, failing); });
  otherwise(!forward, [&] { return wrong_softcap_slope(runner, failing); });
  or_by_fitting(!forward, [&] { return wrong_row_statistic(failing); });
  otherwise(forward, [&] { return read_mask_back_alone(runner, failing); });
  if (forward && found.lines.empty()) {
    if (const Statement step = unless_cut_short(runner, [&] { return failing_step(runner, failing); }))
      found.lines = {"unknown-cause"_id, step};
  }
  return found;
}

// It can have no relatives, and needs none: nothing fits so many numbers by chance.
Diagnosis causes_of_large(Runner& runner, const AttentionEvidence& failure, size_t output) {
  constexpr double kMostWork = 4e9;
  const double work = plain_work(failure.subject, 16);
  if (work > kMostWork || !is_gross(failure)) return {};
  const std::span alone(&failure, 1);
  Diagnosis read;
  if (work <= kMostReadWork && !is_gradient(output)) read = misplaced_queries(alone, output);
  if (work <= kMostReadWork && !read.cause) {
    read = unless_cut_short(runner, [&] {
      return is_gradient(output) ? read_gradient_mask_back(runner, alone) : read_mask_back(runner, alone);
    });
  }
  if (has_exact_rules(read)) return read;
  const GivenCall call = given_call(failure.subject, failure.problem, failure.results);
  const Diagnosis fitted =
      causes_in_call(call, as_evidence(failure.subject, failure.conventions,
                                       judge_given(call, failure.conventions, kReplayedPairs, 1)));
  return fitted.cause ? fitted : read;
}

// RoPE is judged bit for bit, so an undeclared rounding would hide whatever else differs.
Diagnosis causes_beside_a_rounding(Relatives<RopeEvidence> relatives) {
  const Case c = relatives.failing.front().subject;
  for (const Rounding rounding : {Rounding::kOrdered, Rounding::kSingle, Rounding::kAny}) {
    if (rounding == c.rounding) continue;
    for (auto* pieces : {&relatives.failing, &relatives.passing}) {
      for (RopeEvidence& piece : *pieces) piece.problem.rounding = rounding;
    }
    Diagnosis found = causes_among(other_rotations(c), relatives);
    if (!found.cause) continue;
    const std::string_view name = field_named("rounding").choices[static_cast<size_t>(rounding)];
    found.lines.push_back(with_remedy("also-other-rounding"_id, fmt::format("rounding=\"{}\"", name)));
    return found;
  }
  return {};
}

Diagnosis rope_causes(Runner& runner, const Relatives<RopeEvidence>& relatives) {
  Diagnosis found = causes_among(rope_hypotheses(relatives.failing.front().subject), relatives);
  const bool only_rounding = std::ranges::none_of(relatives.failing, [](RopeEvidence piece) {
    piece.problem.rounding = Rounding::kAny;
    return judge_rope(piece.problem, piece.out).failed();
  });
  if (only_rounding && found.cause.remedy.empty())
    append(found, with_remedy("other-rounding"_id, "rounding=\"any\""));
  if (!found.cause) found = causes_beside_a_rounding(relatives);
  if (!found.cause)
    found = unless_cut_short(runner, [&] { return read_tables_back(runner, relatives.failing); });
  return found;
}

// On the CPU, PyTorch's NaN in BF16 has the bits of the poison. In the other types it does not.
template <class Evidence>
Location location_of(const Runner& runner, const Evidence& failure, const Gatherer<Evidence>& gatherer) {
  const Declaration& declaration = runner.declaration();
  Location location = locate(failure, declaration.zeroed_outputs ? Unwritten::kZero : Unwritten::kPoison);
  if (!location.poisoned || !declaration.in_python || declaration.on_gpu ||
      failure.subject.dtype != DType::kBf16)
    return location;
  for (const char* type : {"fp32", "fp16"}) {
    const Case other = with_field(failure.subject, field_named("dtype"), std::string(type));
    const std::optional<Evidence> piece = small_enough(other) ? gatherer.observe(other) : std::nullopt;
    if (piece && gatherer.resemblance(*piece) == Outcome::kFail)
      return locate(*piece).poisoned ? location : locate(failure, Unwritten::kNever);
  }
  return locate(failure, Unwritten::kPoisonOrNan);
}

template <class Evidence>
Diagnosis diagnose(Runner& runner, const Location& location, const std::vector<Evidence>& failing,
                   const std::function<Diagnosis()>& causes) {
  const Statement stray = unless_cut_short(runner, [&] { return find_stray_read(runner, failing); });
  // What looks unwritten was then written, with its own poison.
  if (stray.is("reads-output"_id)) return located(locate(failing.front(), Unwritten::kNever), stray);
  if (stray || location.unwritten) return located(location, stray);
  Diagnosis found = causes();
  if (found.lines.empty()) found.lines.emplace_back("unknown-cause"_id);
  return located(location, found);
}

}  // namespace

std::optional<AttentionEvidence> observe_attention(Runner& runner, const Case& wanted) {
  const Case c = canonical(wanted);
  return unless_cut_short(runner, [&]() -> std::optional<AttentionEvidence> {
    if (!is_declared(runner, c)) return std::nullopt;
    AttentionEvidence piece{c, build_attention(c), runner.conventions(), {}, {}};
    if (piece.conventions.model.empty_rows == EmptyRows::kNever &&
        std::ranges::max(empty_rows(piece.problem).values()) != 0)
      return std::nullopt;
    piece.results = runner.attention(c, piece.problem).results;
    piece.expected = expect(piece.problem, piece.conventions, piece.results.lse);
    return piece;
  });
}

Diagnosis explain_attention(Runner& runner, AttentionEvidence failure, const std::optional<Case>& unshrunk) {
  const size_t output = first_wrong_output(failure);
  if (output == kOutputs.size()) return located({"unsampled-row"_id});
  Compiles compiles(runner, failure.subject);
  const Gatherer<AttentionEvidence> gatherer{
      [&](const Case& c) { return compiles.allow(c) ? observe_attention(runner, c) : std::nullopt; },
      [&](const AttentionEvidence& piece) {
        const size_t wrong = first_wrong_output(piece);
        if (wrong == kOutputs.size()) return Outcome::kPass;
        return is_gradient(wrong) == is_gradient(output) ? Outcome::kFail : Outcome::kInconclusive;
      }};
  const Location location = location_of(runner, failure, gatherer);
  if (has_history(failure.subject))
    return located(location,
                   small_enough(failure.subject) ? stale_cause(runner, failure, output) : Statement());
  if (!small_enough(failure.subject))
    return located(location, location.unwritten ? Diagnosis() : causes_of_large(runner, failure, output));

  const Relatives<AttentionEvidence> relatives = gatherer.around(std::move(failure));
  Diagnosis found = diagnose(runner, location, relatives.failing,
                             [&] { return attention_causes(runner, gatherer, relatives, output, unshrunk); });
  const auto in_empty_rows = [](const AttentionEvidence& piece) { return locate(piece).only_empty_rows; };
  // With any other cause, leaving empty rows out would only hide it.
  const bool is_unguarded =
      !found.cause || found.cause.is("empty-row-nan"_id) || found.cause.is("backward-empty-row-nan"_id);
  if (is_unguarded && std::ranges::all_of(relatives.failing, in_empty_rows))
    found.lines.emplace_back("no-empty-rows"_id);
  return found;
}

Statement measure_roundings(Runner& runner, AttentionEvidence failure) {
  if (first_wrong_output(failure) == kOutputs.size()) return {};
  const Observe observe = [&](const Case& c) { return observe_attention(runner, c); };
  return unless_cut_short(runner, [&] { return undeclared_roundings(runner, {std::move(failure)}, observe); })
      .cause;
}

Diagnosis explain_rope(Runner& runner, RopeEvidence failure) {
  Compiles compiles(runner, failure.subject);
  const Gatherer<RopeEvidence> gatherer{
      [&](const Case& c) { return compiles.allow(c) ? observe_rope(runner, c) : std::nullopt; },
      [](const RopeEvidence& piece) { return judge_rope(piece.problem, piece.out).outcome; }};
  const Location location = location_of(runner, failure, gatherer);
  if (!small_enough(failure.subject)) return located(location);
  if (has_history(failure.subject)) {
    RopeProblem stale = build_rope(earlier_call(failure.subject, runner));
    const bool same_shape = stale.x.shape() == failure.problem.x.shape();
    stale.x = failure.problem.x;
    const bool fits = same_shape && judge_rope(stale, failure.out).outcome == Outcome::kPass;
    return located(location, fits ? Statement("stale"_id, "tables") : Statement());
  }

  const Relatives<RopeEvidence> relatives = gatherer.around(std::move(failure));
  // Every arithmetic fits values that are right.
  if (std::ranges::all_of(relatives.failing,
                          [](const RopeEvidence& piece) { return locate(piece).only_signs; }))
    return located(location, Statement("zero-sign"_id));
  return diagnose(runner, location, relatives.failing, [&] { return rope_causes(runner, relatives); });
}

}  // namespace attncheck
