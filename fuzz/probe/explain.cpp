#include "fuzz/probe/explain.hpp"

#include <fmt/format.h>

#include "fuzz/case/fields.hpp"
#include "fuzz/case/priming.hpp"
#include "fuzz/inputs/inputs.hpp"
#include "fuzz/probe/hazards.hpp"
#include "fuzz/probe/hypotheses.hpp"
#include "fuzz/probe/locate.hpp"
#include "fuzz/probe/loosened.hpp"
#include "fuzz/probe/misplaced.hpp"
#include "fuzz/probe/precision.hpp"
#include "fuzz/probe/readback.hpp"
#include "fuzz/probe/relatives.hpp"
#include "fuzz/probe/stray_reads.hpp"
#include "fuzz/protocol/errors.hpp"
#include "fuzz/protocol/wording.hpp"
#include "reference/masks.hpp"

namespace attncheck {
namespace {

using Lines = std::vector<std::string>;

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

// A framework takes seconds over each compile, so the relatives of one failure get only a few.
class Compiles {
 public:
  Compiles(const Runner& runner, const Case& failing)
      : runner_(runner), has_odd_scale_(failing.scale.value_or(1) <= 0) {}

  bool allow(const Case& c) {
    // The contrast that tells most about such a scale comes last.
    const size_t most = has_odd_scale_ && !c.scale ? 9 : 8;
    const std::string key = compile_key(runner_.declaration(), c);
    if (keys_.size() < most && is_declared(runner_, c)) keys_.insert(key);
    return keys_.contains(key);
  }

 private:
  const Runner& runner_;
  bool has_odd_scale_;
  std::set<std::string> keys_;
};

std::string with_remedy(const std::string& text, const std::string& remedy) {
  return remedy.empty() ? text : fmt::format("{} If that is meant, {}.", text, remedy);
}

// The members of a family are told as one.
template <class Evidence>
Lines sentences_for(const std::vector<const Hypothesis<Evidence>*>& fitting, bool with_remedies) {
  Lines lines;
  for (const Hypothesis<Evidence>* hypothesis : fitting) {
    const bool has_kin = !hypothesis->family.empty() &&
                         std::ranges::count(fitting, hypothesis->family, &Hypothesis<Evidence>::family) > 1;
    const std::string line =
        has_kin ? hypothesis->family : with_remedy(hypothesis->text, with_remedies ? hypothesis->remedy : "");
    if (std::ranges::count(lines, line) == 0) lines.push_back(line);
  }
  return lines;
}

// Those that fit every relative are the better explanation. The others hold only where the kernel fails, so
// no declaration would cover them, and a marginal failure would fit them by chance.
template <class Evidence>
Lines causes_among(const std::vector<Hypothesis<Evidence>>& hypotheses,
                   const Relatives<Evidence>& relatives) {
  std::vector<const Hypothesis<Evidence>*> always, sometimes;
  for (const Hypothesis<Evidence>& hypothesis : hypotheses) {
    if (test_on(hypothesis, relatives.failing) != Outcome::kPass) continue;
    (test_on(hypothesis, relatives.passing) != Outcome::kFail ? always : sometimes).push_back(&hypothesis);
  }
  if (!any_gross(relatives.failing)) sometimes.clear();
  Lines causes = sentences_for(always.empty() ? sometimes : always, !always.empty());
  // Many fits mean that the results cannot tell them apart, as when they are all zero.
  constexpr size_t kMostRivals = 3;
  if (causes.empty() || causes.size() > kMostRivals) return {};
  if (always.empty()) causes[0].insert(0, kWhereItFails);
  for (size_t n = 1; n < causes.size(); ++n) causes[n].insert(0, "Or, with the same results: ");
  return causes;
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

AttentionHypotheses hypotheses_for(const std::vector<AttentionEvidence>& failing, size_t output) {
  const Case c = at_largest_sizes(failing);
  AttentionHypotheses all = result_hypotheses(c, failing.front().conventions, output);
  if (is_gradient(output)) std::ranges::move(gradient_hypotheses(c), std::back_inserter(all));
  for (const auto& list : {other_masks, other_scores}) {
    for (const OtherProblem& other : list(c))
      all.push_back(!is_gradient(output) ? solves_instead(other) : differentiates_instead(other));
  }
  return all;
}

Lines conventions_that_fit_roughly(AttentionHypotheses hypotheses,
                                   const Relatives<AttentionEvidence>& relatives) {
  std::erase_if(hypotheses, [](const auto& hypothesis) { return hypothesis.remedy.empty(); });
  const std::optional loose = loosened(relatives);
  Lines causes = loose ? causes_among(hypotheses, *loose) : Lines();
  // Under so loose a bound, a fit to the failing relatives alone may be chance.
  if (causes.empty() || causes.front().starts_with(kWhereItFails)) return {};
  causes.emplace_back("That fits only roughly, so the kernel may also round more coarsely than declared.");
  return causes;
}

Lines stale_cause(const Runner& runner, const AttentionEvidence& failure, size_t output) {
  const AttentionProblem earlier = build_attention(earlier_call(failure.subject, runner));
  for (const Hypothesis<AttentionEvidence>& hypothesis : stale_hypotheses(earlier, output)) {
    if (hypothesis.test(failure) == Outcome::kPass) return {hypothesis.text};
  }
  return {};
}

// No computation fits a large, plainly wrong result by chance.
bool rules_out_chance(const std::vector<AttentionEvidence>& failing) {
  constexpr size_t kFewestPieces = 8;
  return failing.size() >= kFewestPieces && std::ranges::any_of(failing, [](const AttentionEvidence& piece) {
           const Case& c = piece.subject;
           return std::min({c.q_len, c.kv_len, c.head_dim}) >= 6 && is_gross(piece);
         });
}

// In a kernel with several faults, a larger relative may run into another one, which would refute the true
// cause. So the case is grown again, only in those ways that an explanation of the shrunk case survives.
Lines cause_among_several(Runner& runner, const Gatherer<AttentionEvidence>& gatherer,
                          const std::vector<AttentionEvidence>& failing, size_t output) {
  const AttentionEvidence& shrunk = failing.front();
  AttentionHypotheses left = hypotheses_for(failing, output);
  std::erase_if(left, [&](const auto& hypothesis) { return hypothesis.test(shrunk) != Outcome::kPass; });
  Lines causes;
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
  if (causes.empty() && !is_gradient(output) && is_masked_wrongly(shrunk)) {
    const Relatives relatives = gatherer.around(shrunk, is_masked_wrongly);
    if (rules_out_chance(relatives.failing)) causes = read_mask_back(runner, relatives.failing);
  }
  if (!causes.empty())
    causes.emplace_back("Some larger cases are wrong in another way too, so there may be a second fault.");
  return causes;
}

// The kernel's row sum shows only in its LSE.
std::string row_sum_cause(const Observe& observe, const std::vector<AttentionEvidence>& failing) {
  std::vector<AttentionEvidence> with_lse;
  for (const AttentionEvidence* piece : {&failing.front(), &failing.back()}) {
    Case c = piece->subject;
    c.return_lse = true;
    c.batch = std::max<Index>(c.batch, 32 / (c.heads * c.q_len));
    if (std::optional<AttentionEvidence> observed = observe(c)) with_lse.push_back(std::move(*observed));
  }
  return test_on(narrow_row_sum(), with_lse) == Outcome::kPass ? narrow_row_sum().text : "";
}

// Each way is tried only if those before it have found nothing: they go from exact fits to mere signs.
Lines attention_causes(Runner& runner, const Gatherer<AttentionEvidence>& gatherer,
                       const Relatives<AttentionEvidence>& relatives, size_t output,
                       const std::optional<Case>& unshrunk) {
  const std::vector<AttentionEvidence>& failing = relatives.failing;
  const bool forward = !is_gradient(output);
  const Observe observe = [&](const Case& c) { return observe_attention(runner, c); };
  const AttentionHypotheses hypotheses = hypotheses_for(failing, output);
  Lines causes = causes_among(hypotheses, relatives);
  if (causes.empty()) causes = conventions_that_fit_roughly(hypotheses, relatives);
  if (forward && (causes.empty() || causes.front().starts_with(kWhereItFails)))
    std::ranges::move(unless_cut_short(runner, [&] { return read_mask_back(runner, failing); }),
                      std::back_inserter(causes));
  const auto otherwise = [&](bool applies, const std::function<std::string()>& way) {
    if (!applies || !causes.empty()) return;
    if (std::string cause = unless_cut_short(runner, way); !cause.empty()) causes.push_back(std::move(cause));
  };
  otherwise(!forward, [&] { return read_gradient_mask_back(runner, failing); });
  otherwise(forward, [&] { return read_heads_back(runner, failing); });
  otherwise(output != kLseIndex, [&] { return misplaced_results(failing, output); });
  otherwise(forward, [&] { return read_bias_type_back(runner, failing); });
  otherwise(true, [&] { return hazard_behind(relatives, output); });
  if (causes.empty()) causes = causes_among(fitted_hypotheses(failing, output), relatives);
  if (causes.empty())
    causes = unless_cut_short(runner, [&] { return cause_among_several(runner, gatherer, failing, output); });
  otherwise(output == kOutIndex, [&] { return row_sum_cause(observe, failing); });
  otherwise(forward, [&] { return read_weights_back(runner, failing); });
  otherwise(!forward, [&] { return shows_rounded_delta(failing) ? "" : wrong_row_statistic(failing); });
  otherwise(true, [&] {
    // A shrunk case is often the faintest failure, so a looser model must also cover the unshrunk one.
    std::vector<AttentionEvidence> all = failing;
    std::optional<AttentionEvidence> original = unshrunk ? observe(*unshrunk) : std::nullopt;
    if (original) all.insert(all.begin() + 1, std::move(*original));
    return looser_precision(all, observe);
  });
  return causes;
}

// RoPE is judged bit for bit, so an undeclared rounding would hide whatever else differs.
Lines causes_beside_a_rounding(Relatives<RopeEvidence> relatives) {
  const Case c = relatives.failing.front().subject;
  for (const Rounding rounding : {Rounding::kOrdered, Rounding::kSingle, Rounding::kAny}) {
    if (rounding == c.rounding) continue;
    for (auto* pieces : {&relatives.failing, &relatives.passing}) {
      for (RopeEvidence& piece : *pieces) piece.problem.rounding = rounding;
    }
    Lines causes = causes_among(other_rotations(c), relatives);
    if (causes.empty()) continue;
    const std::string_view name = field_named("rounding").choices[static_cast<size_t>(rounding)];
    causes.push_back(
        with_remedy("It also rounds in another way.", fmt::format("declare rounding=\"{}\"", name)));
    return causes;
  }
  return {};
}

void reword_unwritten(Location& location, std::string_view wording) {
  constexpr std::string_view kUnwritten = "never written";
  if (const size_t at = location.text.find(kUnwritten); at != std::string::npos)
    location.text.replace(at, kUnwritten.size(), wording);
}

// On the CPU, PyTorch's NaN in BF16 has the bits of the poison. In the other types it does not.
template <class Evidence>
Location location_of(const Runner& runner, const Evidence& failure, const Gatherer<Evidence>& gatherer) {
  const Declaration& declaration = runner.declaration();
  Location location = locate(failure, declaration.zeroed_outputs);
  if (!location.poisoned || !declaration.in_python || declaration.on_gpu ||
      failure.subject.dtype != DType::kBf16)
    return location;
  std::string_view wording = "NaN or never written";
  for (const char* type : {"fp32", "fp16"}) {
    const Case other = with_field(failure.subject, field_named("dtype"), std::string(type));
    const std::optional<Evidence> piece = small_enough(other) ? gatherer.observe(other) : std::nullopt;
    if (!piece || gatherer.resemblance(*piece) != Outcome::kFail) continue;
    if (locate(*piece, false).poisoned) return location;
    wording = "NaN";
    break;
  }
  reword_unwritten(location, wording);
  location.unwritten = false;
  return location;
}

// The location, then what was found.
Lines explanation_of(Location location, const StrayRead& stray, const std::function<Lines()>& causes) {
  if (stray.of_output) reword_unwritten(location, "NaN");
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
          other.remedy, other.family};
}

Lines explain_attention(Runner& runner, AttentionEvidence failure, const std::optional<Case>& unshrunk) {
  const size_t output = first_wrong_output(failure);
  if (output == kOutputNames.size()) return {"A row outside the sample is not finite."};
  Compiles compiles(runner, failure.subject);
  const Gatherer<AttentionEvidence> gatherer{
      [&](const Case& c) { return compiles.allow(c) ? observe_attention(runner, c) : std::nullopt; },
      [&](const AttentionEvidence& piece) {
        const size_t wrong = first_wrong_output(piece);
        if (wrong == kOutputNames.size()) return Outcome::kPass;
        return is_gradient(wrong) == is_gradient(output) ? Outcome::kFail : Outcome::kInconclusive;
      }};
  const Location location = location_of(runner, failure, gatherer);
  if (!small_enough(failure.subject)) return {location.text};
  if (has_history(failure.subject)) {
    Lines lines = stale_cause(runner, failure, output);
    lines.insert(lines.begin(), location.text);
    return lines;
  }

  const Relatives<AttentionEvidence> relatives = gatherer.around(std::move(failure));
  const bool only_empty_rows = std::ranges::all_of(relatives.failing, [&](const AttentionEvidence& piece) {
    return locate(piece, false).only_empty_rows;
  });
  const StrayRead stray =
      unless_cut_short(runner, [&] { return find_stray_read(runner, relatives.failing); });
  Lines lines = explanation_of(
      location, stray, [&] { return attention_causes(runner, gatherer, relatives, output, unshrunk); });
  if (only_empty_rows && std::ranges::none_of(lines, [](const std::string& line) {
        return line.find("declare") != std::string::npos;
      }))
    lines.emplace_back("If every query always sees a key, declare empty_rows=\"never\".");
  return lines;
}

Lines explain_rope(Runner& runner, RopeEvidence failure) {
  Compiles compiles(runner, failure.subject);
  const Gatherer<RopeEvidence> gatherer{
      [&](const Case& c) { return compiles.allow(c) ? observe_rope(runner, c) : std::nullopt; },
      [](const RopeEvidence& piece) { return judge_rope(piece.problem, piece.out).outcome; }};
  const Location location = location_of(runner, failure, gatherer);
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

  const Relatives<RopeEvidence> relatives = gatherer.around(std::move(failure));
  // Every arithmetic fits values that are right.
  if (std::ranges::all_of(relatives.failing,
                          [](const RopeEvidence& piece) { return locate(piece, false).only_signs; }))
    return {location.text,
            "A zero gets the other sign, as when a product is negated by subtracting it from 0."};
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
    if (causes.empty()) causes = causes_beside_a_rounding(relatives);
    if (!causes.empty()) return causes;
    const std::string tables =
        unless_cut_short(runner, [&] { return read_tables_back(runner, relatives.failing); });
    return tables.empty() ? Lines() : Lines{tables};
  });
}

}  // namespace attncheck
