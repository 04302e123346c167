#include "fuzz/diagnosis/explain.hpp"

#include <fmt/format.h>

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

// Each hypothesis costs one run of the reference.
bool small_enough(const Case& c) {
  constexpr double kMostWork = 2e7;
  const Index keys = c.op == Op::kRope ? 8 : c.kv_len;
  return static_cast<double>(c.batch * c.heads) * static_cast<double>(c.q_len + 16) *
             static_cast<double>((keys + 16) * (c.head_dim + 32)) <=
         kMostWork;
}

using Growth = std::function<void(Case&)>;

// Adds to some sizes.
Growth adding(Index step, std::vector<Index Case::*> sizes, bool for_each_rank = false) {
  return [=](Case& c) {
    for (Index Case::*size : sizes) c.*size += step * (for_each_rank ? c.mesh : 1);
  };
}

// Ways to make a case less special. Of each list, the first that still fails is kept. The later steps of a
// list keep the remainder by a tile.
std::vector<std::vector<Growth>> growths() {
  const auto steps = [](std::initializer_list<Index> amounts, const std::vector<Index Case::*>& sizes,
                        bool for_each_rank) {
    std::vector<Growth> ways;
    for (const Index amount : amounts) ways.push_back(adding(amount, sizes, for_each_rank));
    return ways;
  };
  const auto widen = [](std::optional<Index> Case::*side) -> Growth {
    return [=](Case& c) { c.*side = (c.*side) && *(c.*side) < c.kv_len ? *(c.*side) + 2 : c.*side; };
  };
  const Growth next_seed = [](Case& c) { c.seed = c.seed % 1000 + 1; };
  return {steps({6, 8, 16, 64}, {&Case::head_dim, &Case::v_head_dim}, false),
          steps({6, 8, 16, 64}, {&Case::q_len, &Case::kv_len}, true),
          steps({3, 16, 64}, {&Case::kv_len}, true),
          steps({5, 16, 64}, {&Case::q_len}, true),
          {[](Case& c) {
            c.heads += 2 * (c.heads / c.kv_heads);
            c.kv_heads += 2;
          }},
          {adding(2, {&Case::batch})},
          steps({34, 32}, {&Case::head_dim, &Case::v_head_dim}, false),
          {[](Case& c) { c.mesh += c.mesh > 1 ? 1 : 0; }},
          {widen(&Case::window_left)},
          {widen(&Case::window_right)},
          {[](Case& c) { c.prefix += c.prefix > 0 && c.prefix < c.kv_len ? 2 : 0; }},
          {[](Case& c) { c.scale = c.scale ? std::optional(*c.scale * 0.375) : c.scale; }},
          {[](Case& c) { c.kv_lens = c.kv_lens == KvLens::kShort ? KvLens::kRandom : c.kv_lens; }},
          {next_seed},
          {next_seed}};
}

// A shrunk case is so plain that many computations agree on it. Larger relatives that fail alike tell them
// apart.
template <class Evidence, class Observe>
std::vector<Evidence> gather(const Runner& runner, Evidence failure, const Observe& observe) {
  std::vector<Evidence> evidence;
  evidence.push_back(std::move(failure));
  for (const std::vector<Growth>& ways : growths()) {
    for (const Growth& grow : ways) {
      Case c = evidence.back().subject;
      grow(c);
      c = canonical(c);
      if (c == evidence.back().subject || c.head_dim > kMaxHeadDim || contradiction(c) != nullptr ||
          undeclared_field(runner.declaration(), c) != nullptr || !small_enough(c) || runner.spoiled()) {
        continue;
      }
      try {
        std::optional<Evidence> more = observe(c);
        if (!more) continue;
        evidence.push_back(std::move(*more));
        break;
      } catch (const CutShort&) {  // NOLINT(bugprone-empty-catch): a probe that ends otherwise is no evidence
      }
    }
  }
  return evidence;
}

// The hypotheses that some evidence supports and none refutes.
template <class Evidence>
std::vector<std::string> fitting(const std::vector<Hypothesis<Evidence>>& hypotheses,
                                 const std::vector<Evidence>& evidence) {
  std::vector<std::string> texts;
  for (const Hypothesis<Evidence>& hypothesis : hypotheses) {
    bool supported = false;
    const bool refuted = std::ranges::any_of(evidence, [&](const Evidence& piece) {
      const Outcome outcome = hypothesis.test(piece);
      supported = supported || outcome == Outcome::kPass;
      return outcome == Outcome::kFail;
    });
    if (supported && !refuted) texts.push_back(hypothesis.text);
  }
  return texts;
}

// Many fits mean that the results cannot tell them apart, as when they are all zero.
void add_causes(const std::vector<std::string>& causes, std::vector<std::string>& lines) {
  constexpr size_t kMostRivals = 3;
  for (size_t n = 0; n < causes.size() && causes.size() <= kMostRivals; ++n)
    lines.push_back(n == 0 ? causes[n] : "This fits as well: " + causes[n]);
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

std::vector<std::string> explain_attention(Runner& runner, AttentionEvidence failure) {
  const Location location = locate(failure, runner.declaration().zeroed_outputs);
  std::vector<std::string> lines{location.text};
  const Case c = failure.subject;
  const size_t output = first_wrong_output(failure);
  if (output == kOutputNames.size()) return {"A row outside the sample is not finite."};
  if (location.unwritten || !small_enough(c)) return lines;

  const std::vector<AttentionEvidence> evidence = gather(runner, std::move(failure), [&](const Case& larger) {
    AttentionEvidence piece{larger, build_attention(larger), runner.conventions(), {}, {}};
    piece.results = runner.attention(larger, piece.problem).results;
    piece.expected = expect(piece.problem, piece.conventions);
    return first_wrong_output(piece) == output ? std::optional(std::move(piece)) : std::nullopt;
  });
  const size_t before = lines.size();
  add_causes(fitting(hypotheses_for(c, output), evidence), lines);
  try {
    if (output == 0 && !runner.spoiled())
      std::ranges::move(read_mask_back(runner, evidence), std::back_inserter(lines));
  } catch (const CutShort&) {  // NOLINT(bugprone-empty-catch): the kernel took no probe, so there is nothing
                               // to add
  }
  if (lines.size() > before) return lines;

  const std::vector<std::string> looser = fitting(precision_hypotheses(c), evidence);
  lines.push_back(looser.empty() ? kUnknownCause
                                 : fmt::format("The errors are the size of an extra rounding to the input "
                                               "type. If the kernel is meant to make one, "
                                               "declaring precision {} would let it pass.",
                                               listed(looser, "or")));
  return lines;
}

std::vector<std::string> explain_rope(Runner& runner, RopeEvidence failure) {
  const Location location = locate(failure, runner.declaration().zeroed_outputs);
  std::vector<std::string> lines{location.text};
  const Case c = failure.subject;
  if (location.unwritten || !small_enough(c)) return lines;
  const std::vector<RopeEvidence> evidence = gather(runner, std::move(failure), [&](const Case& larger) {
    RopeEvidence piece{larger, build_rope(larger), {}};
    piece.out = runner.rope(larger, piece.problem).results.out;
    return judge_rope(piece.problem, piece.out).failed() ? std::optional(std::move(piece)) : std::nullopt;
  });
  const size_t before = lines.size();
  add_causes(fitting(rope_hypotheses(c), evidence), lines);
  if (lines.size() > before) return lines;

  const bool only_rounding = std::ranges::none_of(evidence, [](RopeEvidence piece) {
    piece.problem.rounding = Rounding::kAny;
    return judge_rope(piece.problem, piece.out).failed();
  });
  lines.emplace_back(only_rounding ? "The rotation is right, but it is rounded in another order. If that is "
                                     "meant, declare rounding any."
                                   : kUnknownCause);
  return lines;
}

}  // namespace attncheck
