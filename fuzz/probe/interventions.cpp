#include "fuzz/probe/interventions.hpp"

#include "fuzz/case/feature.hpp"
#include "fuzz/case/operation.hpp"
#include "fuzz/judge/compare.hpp"
#include "fuzz/probe/explain.hpp"
#include "fuzz/probe/hypotheses.hpp"
#include "fuzz/probe/readback.hpp"
#include "reference/masks.hpp"

namespace attncheck {
namespace {

constexpr float kFarSmaller = 0x1p-8F;

Outcome outcome_after(Runner& runner, const AttentionEvidence& piece, const ProblemChange& change) {
  AttentionProblem p = piece.problem;
  change(p);
  Case placement = piece.subject;
  if (!p.softcap) placement.softcap.reset();
  const Results results = runner.attention(placement, p).results;
  return judge_attention(p, expect(p, piece.conventions, results.lse), results).outcome;
}

bool has_non_finite_out(const AttentionEvidence& piece) {
  return !std::ranges::all_of(piece.results.out.values(), [](float value) { return std::isfinite(value); });
}

// Smaller codes, for nearly the same real values.
void shrink_codes(Tensor<float>& values, Tensor<float>& scales, DType type) {
  for (float& scale : scales.values()) scale /= kFarSmaller;
  for_each_row(values.shape(), [&](Index b, Index h, Index n) {
    const float scale = scales(b, h, n % scales.rows(), 0);
    for (float& value : std::span(values.row(b, h, n), static_cast<size_t>(values.columns())))
      value = round_to(type, value / scale) * scale;
  });
}

bool values_can_add_up_past_the_range(const AttentionProblem& p) {
  double largest = 0;
  for (const float value : p.v.values())
    largest = std::max(largest, std::isfinite(value) ? std::abs(value) : 0.0);
  return largest * static_cast<double>(p.k.rows()) > largest_finite(p.dtype);
}

Shape first_wrong_element(const AttentionEvidence& failure) {
  return compare(failure.results.out, failure.expected.out, failure.problem.dtype).at;
}

// Makes all scores equal, and low enough for their exponential to be 0.
void lower_scores(AttentionProblem& p) {
  constexpr double kDepth = 128;
  level_scores(p);
  p.softcap.reset();
  const auto factor = static_cast<float>(std::exp2(std::ceil(std::log2(kDepth / std::abs(p.scale)) / 2)));
  for_each_row(p.q.shape(),
               [&](Index b, Index h, Index i) { p.q(b, h, i, 0) = std::copysign(factor, p.scale); });
  for_each_row(p.k.shape(), [&](Index b, Index h, Index n) { p.k(b, h, n, 0) = -factor; });
}

}  // namespace

bool passes_after(Runner& runner, std::span<const AttentionEvidence> failing, const ProblemChange& change) {
  bool passed = false;
  for (const AttentionEvidence& piece : failing) {
    const Outcome outcome = outcome_after(runner, piece, change);
    if (outcome == Outcome::kFail) return false;
    passed = passed || outcome == Outcome::kPass;
  }
  return passed;
}

bool comes_of_wrong_maximum(Runner& runner, const AttentionEvidence& failure) {
  if (first_wrong_output(failure) != kOutIndex || !can_take_probes(failure)) return false;
  AttentionProblem steeper = failure.problem;
  change_scores(steeper, [](float value) { return 16 * value; });
  const auto is_in_range = [&](float value) {
    return std::abs(value) <= largest_finite(steeper.q_dtype.value_or(steeper.dtype));
  };
  if (!std::ranges::all_of(steeper.q.values(), is_in_range)) return false;
  // O is then the share of the weight that the keys have.
  std::ranges::fill(steeper.v.values(), 1.0F);
  const auto [b, h, i, c] = first_wrong_element(failure);
  const float value = runner.attention(failure.subject, steeper).results.out(b, h, i, c);
  return (value == 0 || !std::isfinite(value)) &&
         expect(steeper, failure.conventions).out.exact(b, h, i, c) > 0.5 &&
         passes_after(runner, std::span(&failure, 1), level_scores);
}

Statement underflow_at_another_level(Runner& runner, const AttentionEvidence& failure) {
  const AttentionProblem& p = failure.problem;
  if (term_by_position(failure.subject) == nullptr || p.scale == 0 ||
      !comes_of_wrong_maximum(runner, failure))
    return {};
  const auto [b, h, i, c] = first_wrong_element(failure);
  const bool starts_hidden = visibility(p)(b, h, i, 0) == 0;
  return starts_hidden && outcome_after(runner, failure, lower_scores) == Outcome::kFail
             ? Statement("hidden-start-underflows"_id)
             : Statement();
}

std::optional<AttentionEvidence> with_mild_v_scale(Runner& runner, const AttentionEvidence& given) {
  if (given.problem.v_scale.empty() || given.subject.v_in_k || given.subject.new_keys ||
      !can_take_probes(given))
    return std::nullopt;
  AttentionEvidence piece = given;
  AttentionProblem& p = piece.problem;
  const float factor = 0.75F / std::ranges::max(p.v_scale.values());
  with_same_codes(p, [&] {
    for (float& scale : p.v_scale.values()) scale *= factor;
  });
  piece.results = runner.attention(piece.subject, p).results;
  piece.expected = expect(p, piece.conventions, piece.results.lse);
  return piece;
}

Statement overflow_of_values(Runner& runner, std::span<const AttentionEvidence> failing) {
  const AttentionEvidence& shrunk = failing.front();
  const AttentionProblem& own = shrunk.problem;
  if (!has_non_finite_out(shrunk) || shrunk.subject.v_in_k) return {};
  // Under a wide declaration, to be finite may be all that is asked of the results.
  const auto passes = [&](const ProblemChange& change) {
    return outcome_after(runner, shrunk, change) != Outcome::kFail;
  };
  if (!own.k_scale.empty() && !shrunk.subject.new_keys) {
    if (passes([](AttentionProblem& p) { shrink_codes(p.k, p.k_scale, p.kv_dtype.value()); }))
      return {"codes-overflow"_id, "K"};
    if (passes([](AttentionProblem& p) { shrink_codes(p.v, p.v_scale, p.kv_dtype.value()); }))
      return {"codes-overflow"_id, "V"};
  }
  const auto shrink_v = [](AttentionProblem& p) {
    for (Tensor<float>* tensor : {&p.v, &p.v_scale}) {
      for (float& value : tensor->values()) value *= kFarSmaller;
    }
    if (p.v_scale.empty()) round_in_place(p.kv_dtype.value_or(p.dtype), p.v.values());
  };
  return values_can_add_up_past_the_range(own) && passes(shrink_v) ? "value-sums-overflow"_id : Statement();
}

Statement nan_of_hidden_keys(Runner& runner, const AttentionEvidence& failure) {
  if (failure.subject.masked_keys != MaskedKeys::kNan || failure.subject.v_in_k) return {};
  for (const auto& [name, tensors] :
       std::initializer_list<std::pair<const char*, std::vector<Tensor<float> AttentionProblem::*>>>{
           {"v", {&AttentionProblem::v}},
           {"k", {&AttentionProblem::k}},
           {"kv", {&AttentionProblem::k, &AttentionProblem::v}}}) {
    const auto clear = [&, &members = tensors](AttentionProblem& p) {
      for (const auto member : members)
        std::ranges::replace_if((p.*member).values(), [](float value) { return std::isnan(value); }, 0.0F);
    };
    if (passes_after(runner, {&failure, 1}, clear)) return {"hidden-nan-leaks"_id, name};
  }
  return {};
}

bool fails_within_each_tile(Runner& runner, const AttentionEvidence& failure) {
  return !failure.subject.v_in_k && !passes_after(runner, {&failure, 1}, [](AttentionProblem& p) {
    p = with_equal_scores(p);
    p.softcap.reset();
    p.scale = 1;
    for_each_row(p.q.shape(), [&](Index b, Index h, Index i) { p.q(b, h, i, 0) = 16; });
    for_each_row(p.k.shape(), [&](Index b, Index h, Index n) {
      p.k(b, h, n, 0) = n % 2 == 0 ? 0 : -std::array{6.0F, 7.0F, 8.0F, 10.0F, 12.0F}[n / 2 % 5];
    });
  });
}

Statement misplaced_scales(Runner& runner, std::span<const AttentionEvidence> failing) {
  if (failing.front().subject.scales != Scales::kToken || failing.size() < 2) return {};
  const std::span operands = attention_operation().operands();
  const std::initializer_list<std::pair<const char*, std::vector<std::string_view>>> groups{
      {"q_scale", {"q_scale"}},
      {"k_scale", {"k_scale"}},
      {"v_scale", {"v_scale"}},
      {"kv_scales", {"k_scale", "v_scale"}},
      {"scales", {"q_scale", "k_scale", "v_scale"}}};
  // The slots without a token hold this scale too.
  constexpr float kUnusedScale = 0x1p-6F;
  for (const auto& [name, members] : groups) {
    const auto level = [&, names = members](AttentionProblem& p) {
      for (const std::string_view member : names) {
        const Operand& operand = *std::ranges::find(operands, member, &Operand::name);
        if (!operand.get(&p).empty())
          with_same_codes(p, [&] { change_values(operand, p, [](float) { return kUnusedScale; }); });
      }
    };
    if (passes_after(runner, failing, level)) return {"scales-of-other-tokens"_id, name};
  }
  return {};
}

Statement overflow_of_terms(Runner& runner, const AttentionEvidence& failure) {
  if (error_over_bound(failure) != kInfinity) return {};
  for (const Feature* feature : features()) {
    if (feature->kind != Feature::Kind::kWeights || !feature->is_used(failure.subject) ||
        feature->operands.empty())
      continue;
    const auto tame = [&](AttentionProblem& p) {
      for (const Operand& input : feature->operands)
        change_values(input, p, [](float value) { return std::clamp(value, -8.0F, 8.0F); });
    };
    if (passes_after(runner, {&failure, 1}, tame)) return {"large-term-overflows"_id, feature->name};
  }
  return {};
}

Statement wrong_softcap_slope(Runner& runner, std::span<const AttentionEvidence> failing) {
  const auto has_wrong_dv = [](const AttentionEvidence& piece) { return wrong_outputs(piece)[kDvIndex]; };
  if (!failing.front().problem.softcap || !any_gross(std::vector(failing.begin(), failing.end())) ||
      std::ranges::any_of(failing, has_wrong_dv) || first_wrong_output(failing.front()) > kDkIndex)
    return {};
  return passes_after(runner, failing, [](AttentionProblem& p) { p.softcap.reset(); })
             ? "wrong-softcap-slope"_id
             : Statement();
}

bool has_right_lse(Runner& runner, std::span<const AttentionEvidence> failing) {
  bool is_shown = false;
  for (const AttentionEvidence& piece : failing) {
    Case c = piece.subject;
    c.return_lse = true;
    const std::optional<AttentionEvidence> both = c == piece.subject ? piece : observe_attention(runner, c);
    if (!both || wrong_outputs(*both)[kLseIndex]) return false;
    is_shown = is_shown || (wrong_outputs(*both)[kOutIndex] && is_gross(*both));
  }
  return is_shown;
}

Statement failing_step(Runner& runner, std::span<const AttentionEvidence> failing) {
  const auto out_is_wrong = [](const AttentionEvidence& piece) {
    return wrong_outputs(piece)[kOutIndex] && is_gross(piece);
  };
  if (failing.front().subject.v_in_k || std::ranges::none_of(failing, out_is_wrong)) return {};
  // One case alone may have too wide a bound on LSE.
  if (has_right_lse(runner, std::array{failing.front(), failing.back()})) return "right-up-to-lse"_id;
  const auto without_dots = [](AttentionProblem& p) { std::ranges::fill(p.q.values(), 0.0F); };
  return passes_after(runner, failing, without_dots) ? "right-without-dots"_id : Statement();
}

}  // namespace attncheck
