#include "fuzz/probe/explain.hpp"

#include <fmt/format.h>

#include "fuzz/case/call_file.hpp"
#include "fuzz/case/fields.hpp"
#include "fuzz/case/priming.hpp"
#include "fuzz/inputs/inputs.hpp"
#include "fuzz/probe/attention_causes.hpp"
#include "fuzz/probe/causes.hpp"
#include "fuzz/probe/effects.hpp"
#include "fuzz/probe/hypotheses.hpp"
#include "fuzz/probe/interventions.hpp"
#include "fuzz/probe/locate.hpp"
#include "fuzz/probe/one_call.hpp"
#include "fuzz/probe/precision.hpp"
#include "fuzz/probe/readback.hpp"
#include "fuzz/probe/refits.hpp"
#include "fuzz/probe/relatives.hpp"
#include "fuzz/probe/result_rules.hpp"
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

// Which input it is that must differ in the call before. A call of another shape first makes the kernel start
// anew.
Statement kept_input(Runner& runner, const AttentionEvidence& failure, const AttentionProblem& earlier) {
  const Case& c = failure.subject;
  Case other_shape = c;
  other_shape.batch += 1;
  const auto fails_after = [&](const Case& placement, const AttentionProblem& before) {
    if (!observe_attention(runner, other_shape)) return false;
    runner.attention(placement, before);
    return judge_attention(failure.problem, failure.expected, runner.attention(c, failure.problem).results)
        .failed();
  };
  if (!c.primed || c.primed_by != Priming::kValues || fails_after(c, failure.problem)) return {};
  for (const Mistake& kept : stale_inputs(earlier)) {
    AttentionProblem before = failure.problem;
    kept.change(before);
    if (kept.what.is("stale"_id) && before.kv_lens == failure.problem.kv_lens &&
        before.q_lens == failure.problem.q_lens && fails_after(c, before))
      return {"keeps-input"_id, std::get<std::string>(kept.what.parameters.front())};
  }
  Case before = earlier_call(c, runner);
  before.listed_kv_lens = spelled_out(c).listed_kv_lens;
  before.listed_q_lens = spelled_out(c).listed_q_lens;
  if (c.is_paged() && fails_after(canonical(before), failure.problem))
    return {"keeps-input"_id, "page_table"};
  const bool has_other_lengths =
      earlier.kv_lens != failure.problem.kv_lens || earlier.q_lens != failure.problem.q_lens;
  return has_other_lengths && fails_after(earlier_call(c, runner), earlier)
             ? Statement("keeps-input"_id, "lengths")
             : Statement();
}

Statement stale_cause(Runner& runner, const AttentionEvidence& failure, size_t output) {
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
  std::ranges::transform(stale_inputs(earlier), std::back_inserter(list),
                         is_gradient(output) ? differentiates_instead : solves_instead);
  const auto fitting = std::ranges::find_if(
      list, [&](const auto& hypothesis) { return hypothesis.test(failure) == Outcome::kPass; });
  return fitting != list.end()
             ? fitting->what
             : unless_cut_short(runner, [&] { return kept_input(runner, failure, earlier); });
}

Diagnosis roundings_in(Runner& runner, const AttentionEvidence& failure) {
  const Observe observe = [&](const Case& c) { return observe_attention(runner, c); };
  return unless_cut_short(runner, [&] { return undeclared_roundings(runner, {failure}, observe); });
}

// It can have no relatives, and needs none: nothing fits so many numbers by chance.
Diagnosis causes_of_large(Runner& runner, const AttentionEvidence& failure, size_t output) {
  constexpr double kMostWork = 4e9, kMostWorkToMeasure = 3e8;
  const double work = plain_work(failure.subject, 16);
  // In BF16, a term for the distance underflows only after hundreds of positions.
  if (work <= kMostWorkToMeasure) {
    if (const Statement low =
            unless_cut_short(runner, [&] { return underflow_at_another_level(runner, failure); }))
      return low;
  }
  // A library may split a product, and round its parts, only at large sizes.
  if (work <= kMostWorkToMeasure && !is_gross(failure)) return roundings_in(runner, failure);
  if (work > kMostWork || !is_gross(failure)) return {};
  const std::span alone(&failure, 1);
  Diagnosis read;
  if (work <= kMostReadWork && !is_gradient(output)) read = misplaced_queries(alone, output);
  if (work <= kMostReadWork && !read.cause) {
    read = unless_cut_short(runner, [&] {
      return is_gradient(output) ? read_gradient_mask_back(runner, alone) : read_mask_back(runner, alone);
    });
  }
  if (clauses_in_rules(read) != kNoExactRule) return read;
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

// A broadcast changes the values as well as the strides, and only a worker can hold those apart.
bool fails_without_broadcasts(Runner& runner, const AttentionEvidence& failure) {
  Case dense = failure.subject;
  for (View Case::*view : kViewMembers) dense.*view = is_broadcast(dense.*view) ? View::kDense : dense.*view;
  return dense != failure.subject && is_declared(runner, dense) &&
         judge_attention(failure.problem, failure.expected, runner.attention(dense, failure.problem).results)
             .failed();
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
  const bool tells_little = stray.is("nan-from-workspace"_id);
  if ((stray && !tells_little) || location.unwritten)
    return located(location, tells_little ? Statement() : stray);
  Diagnosis found = causes();
  if (!found.cause && stray) found = stray;
  if (found.lines.empty()) found.lines.emplace_back("unknown-cause"_id);
  return located(location, found);
}

Diagnosis diagnose_attention(Runner& runner, const Gatherer<AttentionEvidence>& gatherer,
                             const Relatives<AttentionEvidence>& relatives, const Location& location,
                             const std::optional<Case>& unshrunk) {
  const size_t output = first_wrong_output(relatives.failing.front());
  Specimens specimens(runner, gatherer, relatives);
  AttentionCauses causes(runner, gatherer, specimens, unshrunk);
  Diagnosis found = diagnose(runner, location, relatives.failing, [&] { return causes.find(); });
  if (const Statement moved = location.unwritten && !found.cause
                                  ? written_elsewhere(specimens.all().failing, output)
                                  : Statement())
    append(found, moved);
  if (const Statement region = found.cause ? Statement() : wrong_part(specimens, output))
    found.lines.insert(found.lines.begin() + 1, region);
  // With any other cause, leaving empty rows out would only hide it.
  const bool is_unguarded =
      !found.cause || found.cause.is("empty-row-nan"_id) || found.cause.is("backward-empty-row-nan"_id);
  if (is_unguarded && causes.spares_rows_with_keys()) found.lines.emplace_back("no-empty-rows"_id);
  return found;
}

}  // namespace

std::optional<AttentionEvidence> observe_attention(Runner& runner, const Case& wanted) {
  const Case c = in_declared_alignment(runner.declaration(), wanted);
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

Gatherer<AttentionEvidence> attention_gatherer(Runner& runner, Compiles& compiles, size_t output) {
  return {[&](const Case& c) {
            return compiles.allow(in_declared_alignment(runner.declaration(), c))
                       ? observe_attention(runner, c)
                       : std::nullopt;
          },
          [=](const AttentionEvidence& piece) {
            const size_t wrong = first_wrong_output(piece);
            if (wrong == kOutputs.size()) return Outcome::kPass;
            return is_gradient(wrong) == is_gradient(output) ? Outcome::kFail : Outcome::kInconclusive;
          },
          [&](const Case& c) { return compiles.is_ready(c); },
          std::bind_front(nearest_declared, std::cref(runner))};
}

Diagnosis explain_attention(Runner& runner, AttentionEvidence failure, const std::optional<Case>& unshrunk) {
  const size_t output = first_wrong_output(failure);
  if (output == kOutputs.size()) return located({"unsampled-row"_id});
  Compiles compiles(runner, failure.subject);
  Gatherer gatherer = attention_gatherer(runner, compiles, output);
  const Location location = location_of(runner, failure, gatherer);
  if (has_history(failure.subject))
    return located(location,
                   small_enough(failure.subject) ? stale_cause(runner, failure, output) : Statement());
  if (!small_enough(failure.subject))
    return located(location, location.unwritten ? Diagnosis() : causes_of_large(runner, failure, output));

  const Relatives<AttentionEvidence> relatives = gatherer.around(std::move(failure));
  compiles.allow_more(2);
  Diagnosis found = diagnose_attention(runner, gatherer, relatives, location, unshrunk);
  const bool has_region = location.unwritten && found.lines.size() > 1;
  if (!is_rule(found) && !has_region && !runner.spoiled()) {
    gatherer.rounds = kManyRounds;
    Diagnosis again = diagnose_attention(runner, gatherer, relatives, location, unshrunk);
    if (is_rule(again) || (!found.cause && again.lines.size() > found.lines.size())) found = std::move(again);
  }
  if (unless_cut_short(runner, [&] { return fails_without_broadcasts(runner, relatives.failing.front()); }))
    found.lines.emplace_back("broadcast-only-repeats"_id);
  return found;
}

Statement measure_roundings(Runner& runner, const AttentionEvidence& failure) {
  return first_wrong_output(failure) < kOutputs.size() ? roundings_in(runner, failure).cause : Statement();
}

Diagnosis explain_rope(Runner& runner, RopeEvidence failure) {
  Compiles compiles(runner, failure.subject);
  const Gatherer<RopeEvidence> gatherer{
      [&](const Case& c) { return compiles.allow(c) ? observe_rope(runner, c) : std::nullopt; },
      [](const RopeEvidence& piece) { return judge_rope(piece.problem, piece.out).outcome; },
      [&](const Case& c) { return compiles.is_ready(c); }};
  const Location location = location_of(runner, failure, gatherer);
  if (!small_enough(failure.subject)) return located(location);
  if (has_history(failure.subject)) {
    RopeProblem stale = build_rope(earlier_call(failure.subject, runner));
    const bool same_shape = stale.x.shape() == failure.problem.x.shape();
    stale.x = failure.problem.x;
    const bool fits = same_shape && judge_rope(stale, failure.out).outcome == Outcome::kPass;
    return located(location, fits ? Statement("stale"_id, "tables") : Statement());
  }

  Relatives<RopeEvidence> relatives = gatherer.around(std::move(failure));
  relatives.add(gatherer.scattered(relatives.failing));
  // Every arithmetic fits values that are right.
  if (std::ranges::all_of(relatives.failing,
                          [](const RopeEvidence& piece) { return locate(piece).only_signs; }))
    return located(location, Statement("zero-sign"_id));
  Diagnosis found =
      diagnose(runner, location, relatives.failing, [&] { return rope_causes(runner, relatives); });
  if (found.cause) return found;
  std::vector<Marks> marks;
  marks.reserve(relatives.failing.size());
  for (const RopeEvidence& piece : relatives.failing)
    marks.push_back(marks_of(piece.subject, kOutIndex, piece.out, expect(piece.problem, piece.out)));
  const Statement region = wrong_region(kOutIndex, marks);
  if (const Statement line = region ? region : wrong_elements(kOutIndex, marks))
    found.lines.insert(found.lines.begin() + 1, line);
  return found;
}

}  // namespace attncheck
