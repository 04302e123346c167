#include "fuzz/diagnosis/explain.hpp"

#include <fmt/format.h>

#include "fuzz/cases/priming.hpp"
#include "fuzz/diagnosis/growths.hpp"
#include "fuzz/diagnosis/hazards.hpp"
#include "fuzz/diagnosis/hypotheses.hpp"
#include "fuzz/diagnosis/locate.hpp"
#include "fuzz/diagnosis/precision.hpp"
#include "fuzz/diagnosis/readback.hpp"
#include "fuzz/diagnosis/stray_reads.hpp"
#include "fuzz/diagnosis/wording.hpp"
#include "fuzz/inputs/inputs.hpp"
#include "fuzz/run/errors.hpp"
#include "reference/fields.hpp"
#include "reference/masks.hpp"

namespace attncheck {
namespace {

using Lines = std::vector<std::string>;

// Each hypothesis costs one run of the reference.
bool small_enough(const Case& c) {
  constexpr double kMostWork = 2e7;
  const Index keys = c.op == Op::kRope ? 8 : c.kv_len;
  return static_cast<double>(c.batch * c.heads) * static_cast<double>(c.q_len + 16) *
             static_cast<double>((keys + 16) * (c.head_dim + 32)) <=
         kMostWork;
}

// Larger cases would meet other stale state than this one did.
bool has_history(const Case& c) { return c.primed || c.calls > 1; }

Case earlier_call(const Case& c, const Runner& runner) {
  return c.primed ? priming_case(c, runner.declaration()) : c;
}

// What `probe` returns, or nothing if the kernel does not come through it.
template <class Probe>
auto unless_cut_short(const Runner& runner, const Probe& probe) -> decltype(probe()) {
  try {
    if (!runner.spoiled()) return probe();
  } catch (const CutShort&) {  // NOLINT(bugprone-empty-catch): a probe that ends otherwise is no evidence
  }
  return {};
}

bool is_declared(const Runner& runner, const Case& c) {
  return c.head_dim <= kMaxHeadDim && contradiction(c) == nullptr &&
         undeclared_field(runner.declaration(), c) == nullptr;
}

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

std::optional<RopeEvidence> observe_rope(Runner& runner, const Case& c) {
  return unless_cut_short(runner, [&]() -> std::optional<RopeEvidence> {
    if (!is_declared(runner, c)) return std::nullopt;
    RopeEvidence piece{c, build_rope(c), {}};
    piece.out = runner.rope(c, piece.problem).results.out;
    return piece;
  });
}

// observe(case) runs the kernel, and likeness(evidence) says kFail for the same failure and kPass for none.
template <class Evidence, class Observe, class Likeness>
Relatives<Evidence> gather(Evidence failure, const Observe& observe, const Likeness& likeness) {
  Relatives<Evidence> relatives;
  relatives.failing.push_back(std::move(failure));
  const auto add = [&](const Case& from, const Growth& grow, bool keep_failure) {
    Case c = from;
    grow(c);
    c = canonical(c);
    std::optional<Evidence> piece = c != from && small_enough(c) ? observe(c) : std::nullopt;
    const Outcome outcome = piece ? likeness(*piece) : Outcome::kInconclusive;
    if (outcome == Outcome::kPass) relatives.passing.push_back(std::move(*piece));
    if (outcome == Outcome::kFail && keep_failure) relatives.failing.push_back(std::move(*piece));
    return outcome == Outcome::kFail;
  };
  for (const std::vector<Growth>& ways : growths()) {
    const Case from = relatives.failing.back().subject;
    std::ranges::any_of(ways, [&](const Growth& grow) { return add(from, grow, true); });
  }
  const Case largest = relatives.failing.back().subject;
  for (const Growth& grow : other_values()) add(largest, grow, true);
  for (const Growth& grow : contrasts()) add(largest, grow, false);
  return relatives;
}

std::string with_remedy(const std::string& text, const std::string& remedy) {
  return remedy.empty() ? text : fmt::format("{} If that is meant, {}.", text, remedy);
}

// Those that fit every relative are the better explanation. The others hold only where the kernel fails, and
// no declaration would cover them.
template <class Evidence>
Lines causes_among(const std::vector<Hypothesis<Evidence>>& hypotheses,
                   const Relatives<Evidence>& relatives) {
  Lines always, sometimes;
  for (const Hypothesis<Evidence>& hypothesis : hypotheses) {
    if (weigh(hypothesis, relatives.failing) != Outcome::kPass) continue;
    if (weigh(hypothesis, relatives.passing) != Outcome::kFail) {
      always.push_back(with_remedy(hypothesis.text, hypothesis.remedy));
    } else {
      sometimes.push_back("Where it fails, this fits: " + hypothesis.text);
    }
  }
  // Many fits mean that the results cannot tell them apart, as when they are all zero.
  constexpr size_t kMostRivals = 3;
  Lines& causes = always.empty() ? sometimes : always;
  if (causes.size() > kMostRivals) return {};
  for (size_t n = 1; n < always.size(); ++n) always[n].insert(0, "This fits as well: ");
  return causes;
}

AttentionHypotheses hypotheses_for(const AttentionEvidence& failure, size_t output) {
  const Case& c = failure.subject;
  AttentionHypotheses all = result_hypotheses(c, failure.conventions, output);
  if (output >= kDqIndex) std::ranges::move(gradient_hypotheses(c), std::back_inserter(all));
  for (const auto& list : {other_masks, other_scores}) {
    for (const OtherProblem& other : list(c))
      all.push_back(output < kDqIndex ? solves_instead(other) : differentiates_instead(other));
  }
  return all;
}

Lines stale_cause(const Runner& runner, const AttentionEvidence& failure, size_t output) {
  const AttentionProblem earlier = build_attention(earlier_call(failure.subject, runner));
  for (const Hypothesis<AttentionEvidence>& hypothesis : stale_hypotheses(earlier, output)) {
    if (hypothesis.test(failure) == Outcome::kPass) return {hypothesis.text};
  }
  return {};
}

// Each way is tried only if those before it have found nothing: they go from exact fits to mere signs.
Lines attention_causes(Runner& runner, Relatives<AttentionEvidence>& relatives, size_t output,
                       const std::optional<Case>& unshrunk) {
  const std::vector<AttentionEvidence>& failing = relatives.failing;
  const bool forward = output < kDqIndex;
  Lines causes = causes_among(hypotheses_for(failing.front(), output), relatives);
  if (forward && (causes.empty() || causes.front().starts_with("Where")))
    std::ranges::move(unless_cut_short(runner, [&] { return read_mask_back(runner, failing); }),
                      std::back_inserter(causes));
  const auto otherwise = [&](bool applies, const std::function<std::string()>& way) {
    if (!applies || !causes.empty()) return;
    if (std::string cause = unless_cut_short(runner, way); !cause.empty()) causes.push_back(std::move(cause));
  };
  otherwise(!forward, [&] { return read_gradient_mask_back(runner, failing); });
  otherwise(forward, [&] { return read_heads_back(runner, failing); });
  otherwise(true, [&] { return hazard_behind(relatives, output); });
  if (causes.empty()) causes = causes_among(fitted_hypotheses(failing, output), relatives);
  otherwise(forward, [&] { return read_weights_back(runner, failing); });
  otherwise(true, [&] {
    const Observe observe = [&](const Case& c) { return observe_attention(runner, c); };
    // A shrunk case is often the faintest failure, so a looser model must also cover the unshrunk one.
    std::optional<AttentionEvidence> original = unshrunk ? observe(*unshrunk) : std::nullopt;
    if (original) relatives.failing.insert(relatives.failing.begin() + 1, std::move(*original));
    return looser_precision(failing, observe);
  });
  return causes;
}

// The location, then what was found.
Lines explanation_of(Location location, const StrayRead& stray, const std::function<Lines()>& causes) {
  if (stray.of_output && location.unwritten) {
    constexpr std::string_view kUnwritten = "never written";
    location.text.replace(location.text.find(kUnwritten), kUnwritten.size(), "NaN");
  }
  Lines lines{location.text};
  if (!stray.text.empty()) lines.push_back(stray.text);
  if (!stray.text.empty() || location.unwritten) return lines;
  std::ranges::move(causes(), std::back_inserter(lines));
  if (lines.size() == 1) lines.emplace_back(kUnknownCause);
  return lines;
}

}  // namespace

Hypothesis<AttentionEvidence> solves_instead(const OtherProblem& other) {
  return {other.text,
          [change = other.change](const AttentionEvidence& evidence) {
            AttentionProblem changed = evidence.problem;
            change(changed);
            return forward_fits(evidence, std::move(changed));
          },
          other.remedy};
}

Lines explain_attention(Runner& runner, AttentionEvidence failure, const std::optional<Case>& unshrunk) {
  const size_t output = first_wrong_output(failure);
  if (output == kOutputNames.size()) return {"A row outside the sample is not finite."};
  const Location location = locate(failure, runner.declaration().zeroed_outputs);
  if (!small_enough(failure.subject)) return {location.text};
  if (has_history(failure.subject)) {
    Lines lines = stale_cause(runner, failure, output);
    lines.insert(lines.begin(), location.text);
    return lines;
  }

  Relatives<AttentionEvidence> relatives = gather(
      std::move(failure), [&](const Case& larger) { return observe_attention(runner, larger); },
      [&](const AttentionEvidence& piece) {
        const size_t wrong = first_wrong_output(piece);
        if (wrong == kOutputNames.size()) return Outcome::kPass;
        return (wrong < kDqIndex) == (output < kDqIndex) ? Outcome::kFail : Outcome::kInconclusive;
      });
  const bool only_empty_rows = std::ranges::all_of(relatives.failing, [&](const AttentionEvidence& piece) {
    return locate(piece, false).only_empty_rows;
  });
  const StrayRead stray =
      unless_cut_short(runner, [&] { return find_stray_read(runner, relatives.failing); });
  Lines lines =
      explanation_of(location, stray, [&] { return attention_causes(runner, relatives, output, unshrunk); });
  if (only_empty_rows && std::ranges::none_of(lines, [](const std::string& line) {
        return line.find("declare") != std::string::npos;
      }))
    lines.emplace_back("If every query always sees a key, declare empty_rows=\"never\".");
  return lines;
}

Lines explain_rope(Runner& runner, RopeEvidence failure) {
  const Location location = locate(failure, runner.declaration().zeroed_outputs);
  const Case c = failure.subject;
  if (!small_enough(c)) return {location.text};
  if (has_history(c)) {
    RopeProblem stale = build_rope(earlier_call(c, runner));
    const bool same_shape = stale.x.shape() == failure.problem.x.shape();
    stale.x = failure.problem.x;
    if (same_shape && judge_rope(stale, failure.out).outcome == Outcome::kPass)
      return {location.text, "The results are those of the earlier call's tables."};
    return {location.text};
  }

  const Relatives<RopeEvidence> relatives = gather(
      std::move(failure), [&](const Case& larger) { return observe_rope(runner, larger); },
      [](const RopeEvidence& piece) { return judge_rope(piece.problem, piece.out).outcome; });
  const StrayRead stray =
      unless_cut_short(runner, [&] { return find_stray_read(runner, relatives.failing); });
  return explanation_of(location, stray, [&] {
    Lines causes = causes_among(rope_hypotheses(c), relatives);
    const bool only_rounding = std::ranges::none_of(relatives.failing, [](RopeEvidence piece) {
      piece.problem.rounding = Rounding::kAny;
      return judge_rope(piece.problem, piece.out).failed();
    });
    if (only_rounding && (causes.empty() || causes.front().find("declare") == std::string::npos))
      causes.push_back(with_remedy("The rotation is right, but it is rounded in another way.",
                                   "declare rounding=\"any\""));
    if (!causes.empty()) return causes;
    const std::string tables =
        unless_cut_short(runner, [&] { return read_tables_back(runner, relatives.failing); });
    return tables.empty() ? Lines() : Lines{tables};
  });
}

}  // namespace attncheck
