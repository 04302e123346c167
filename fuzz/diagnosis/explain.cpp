#include "fuzz/diagnosis/explain.hpp"

#include <fmt/format.h>

#include <cmath>

#include "fuzz/diagnosis/growths.hpp"
#include "fuzz/diagnosis/locate.hpp"
#include "fuzz/diagnosis/readback.hpp"
#include "fuzz/diagnosis/wording.hpp"
#include "fuzz/inputs/inputs.hpp"
#include "fuzz/judge/compare.hpp"
#include "fuzz/run/errors.hpp"
#include "reference/bad_input.hpp"
#include "reference/fields.hpp"

namespace attncheck {
namespace {

constexpr const char* kUnknownCause =
    "No other computation that attncheck knows fits these results, so the cause is unknown.";

constexpr const char* kDeclarationAdvice = " If that is meant";

// Each hypothesis costs one run of the reference.
bool small_enough(const Case& c) {
  constexpr double kMostWork = 2e7;
  const Index keys = c.op == Op::kRope ? 8 : c.kv_len;
  return static_cast<double>(c.batch * c.heads) * static_cast<double>(c.q_len + 16) *
             static_cast<double>((keys + 16) * (c.head_dim + 32)) <=
         kMostWork;
}

template <class Evidence>
struct Relatives {
  std::vector<Evidence> failing;  // in the same way; the first is the shrunk case
  std::vector<Evidence> passing;
};

// observe(case) runs the kernel, and likeness(evidence) says kFail for the same failure and kPass for none.
template <class Evidence, class Observe, class Likeness>
Relatives<Evidence> gather(const Runner& runner, Evidence failure, const Observe& observe,
                           const Likeness& likeness) {
  Relatives<Evidence> relatives;
  relatives.failing.push_back(std::move(failure));
  for (const std::vector<Growth>& ways : growths()) {
    for (const Growth& grow : ways) {
      Case c = relatives.failing.back().subject;
      grow(c);
      c = canonical(c);
      if (c == relatives.failing.back().subject || c.head_dim > kMaxHeadDim || contradiction(c) != nullptr ||
          undeclared_field(runner.declaration(), c) != nullptr || !small_enough(c) || runner.spoiled()) {
        continue;
      }
      try {
        Evidence piece = observe(c);
        const Outcome outcome = likeness(piece);
        if (outcome == Outcome::kInconclusive) continue;
        (outcome == Outcome::kFail ? relatives.failing : relatives.passing).push_back(std::move(piece));
        if (outcome == Outcome::kFail) break;
      } catch (const CutShort&) {  // NOLINT(bugprone-empty-catch): a probe that ends otherwise is no evidence
      }
    }
  }
  return relatives;
}

// kFail if any evidence refutes the hypothesis, or else kPass if any supports it.
template <class Evidence>
Outcome weigh(const Hypothesis<Evidence>& hypothesis, const std::vector<Evidence>& evidence) {
  Outcome overall = Outcome::kInconclusive;
  for (const Evidence& piece : evidence) {
    const Outcome outcome = hypothesis.test(piece);
    if (outcome == Outcome::kFail) return outcome;
    if (outcome == Outcome::kPass) overall = outcome;
  }
  return overall;
}

// Those that fit every relative are the better explanation. The others hold only where the kernel fails, and
// no declaration would cover them.
template <class Evidence>
void add_causes(const std::vector<Hypothesis<Evidence>>& hypotheses, const Relatives<Evidence>& relatives,
                std::vector<std::string>& lines) {
  std::vector<std::string> always, sometimes;
  for (const Hypothesis<Evidence>& hypothesis : hypotheses) {
    if (weigh(hypothesis, relatives.failing) != Outcome::kPass) continue;
    if (weigh(hypothesis, relatives.passing) != Outcome::kFail) {
      always.push_back(hypothesis.text);
    } else {
      sometimes.push_back("Where it fails, this fits: " +
                          hypothesis.text.substr(0, hypothesis.text.find(kDeclarationAdvice)));
    }
  }
  // Many fits mean that the results cannot tell them apart, as when they are all zero.
  constexpr size_t kMostRivals = 3;
  const std::vector<std::string>& causes = always.empty() ? sometimes : always;
  for (size_t n = 0; n < causes.size() && causes.size() <= kMostRivals; ++n) {
    lines.push_back(n == 0 || always.empty() ? causes[n] : "This fits as well: " + causes[n]);
  }
}

AttentionEvidence observe_attention(Runner& runner, const Case& c) {
  AttentionEvidence piece{c, build_attention(c), runner.conventions(), {}, {}};
  piece.results = runner.attention(c, piece.problem).results;
  piece.expected = expect(piece.problem, piece.conventions, piece.results.lse);
  return piece;
}

// The declarations under which every piece of evidence would pass.
std::string looser_precision(const std::vector<AttentionEvidence>& evidence) {
  std::vector<std::string> names;
  for (const auto& hypothesis : precision_hypotheses(evidence.front().subject)) {
    if (weigh(hypothesis, evidence) == Outcome::kPass) names.push_back(hypothesis.text);
  }
  if (names.empty()) return kUnknownCause;
  return fmt::format(
      "The cause is unknown, but the errors are small enough for a looser model: these cases pass with "
      "precision {} declared.",
      listed(names, "or"));
}

size_t first_wrong_output(const AttentionEvidence& evidence) {
  const auto wrong = wrong_outputs(evidence);
  return static_cast<size_t>(std::ranges::find(wrong, true) - wrong.begin());
}

AttentionHypotheses hypotheses_for(const Case& c, size_t output) {
  AttentionHypotheses all = result_hypotheses(c, output);
  for (const auto& list :
       output < 2 ? std::vector{mask_hypotheses, score_hypotheses} : std::vector{gradient_hypotheses}) {
    std::ranges::move(list(c), std::back_inserter(all));
  }
  return all;
}

}  // namespace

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

Outcome forward_fits(const AttentionEvidence& evidence, AttentionProblem other) {
  // Where the other problem has no bound, NaN would pass without being explained.
  if (std::ranges::any_of(evidence.results.out.values(), [](float value) { return std::isnan(value); }))
    return Outcome::kFail;
  other.d_out = {};
  try {
    return judge_attention(other, expect(other, evidence.conventions),
                           {evidence.results.out, evidence.results.lse, {}, {}, {}})
        .outcome;
  } catch (const BadInput&) {
    return Outcome::kFail;  // the other computation has no finite result
  }
}

Hypothesis<AttentionEvidence> solves_instead(std::string text,
                                             std::function<void(AttentionProblem&)> change) {
  return {std::move(text), [change = std::move(change)](const AttentionEvidence& evidence) {
            AttentionProblem other = evidence.problem;
            change(other);
            return forward_fits(evidence, std::move(other));
          }};
}

std::vector<std::string> explain_attention(Runner& runner, AttentionEvidence failure,
                                           const std::optional<Case>& unshrunk) {
  const size_t output = first_wrong_output(failure);
  if (output == kOutputNames.size()) return {"A row outside the sample is not finite."};
  const Location location = locate(failure, runner.declaration().zeroed_outputs);
  std::vector<std::string> lines{location.text};
  const Case c = failure.subject;
  // Probes would meet other stale state than the case did.
  if (location.unwritten || c.primed || !small_enough(c)) return lines;

  Relatives<AttentionEvidence> relatives = gather(
      runner, std::move(failure), [&](const Case& larger) { return observe_attention(runner, larger); },
      [&](const AttentionEvidence& piece) {
        const size_t wrong = first_wrong_output(piece);
        return wrong == output                ? Outcome::kFail
               : wrong == kOutputNames.size() ? Outcome::kPass
                                              : Outcome::kInconclusive;
      });
  add_causes(hypotheses_for(c, output), relatives, lines);
  try {
    if (output == 0 && !runner.spoiled())
      std::ranges::move(read_mask_back(runner, relatives.failing), std::back_inserter(lines));
    if (lines.size() == 1 && !runner.spoiled()) {
      if (unshrunk) relatives.failing.push_back(observe_attention(runner, *unshrunk));
      lines.push_back(looser_precision(relatives.failing));
    }
  } catch (const CutShort&) {  // NOLINT(bugprone-empty-catch): the kernel took no probe, so there is nothing
                               // to add
  }
  if (lines.size() == 1) lines.emplace_back(kUnknownCause);
  return lines;
}

std::vector<std::string> explain_rope(Runner& runner, RopeEvidence failure) {
  const Location location = locate(failure, runner.declaration().zeroed_outputs);
  std::vector<std::string> lines{location.text};
  const Case c = failure.subject;
  if (location.unwritten || c.primed || !small_enough(c)) return lines;

  const auto observe = [&](const Case& larger) {
    RopeEvidence piece{larger, build_rope(larger), {}};
    piece.out = runner.rope(larger, piece.problem).results.out;
    return piece;
  };
  const Relatives<RopeEvidence> relatives =
      gather(runner, std::move(failure), observe,
             [](const RopeEvidence& piece) { return judge_rope(piece.problem, piece.out).outcome; });
  add_causes(rope_hypotheses(c), relatives, lines);
  if (lines.size() > 1) return lines;

  const bool only_rounding = std::ranges::none_of(relatives.failing, [](RopeEvidence piece) {
    piece.problem.rounding = Rounding::kAny;
    return judge_rope(piece.problem, piece.out).failed();
  });
  lines.emplace_back(
      only_rounding
          ? "The rotation is right, but it is rounded in another way. If that is meant, declare rounding any."
          : kUnknownCause);
  return lines;
}

}  // namespace attncheck
