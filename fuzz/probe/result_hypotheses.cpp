// Other conventions and roundings that a kernel's results might follow.
#include <fmt/format.h>

#include "fuzz/case/feature.hpp"
#include "fuzz/probe/hypotheses.hpp"

namespace attncheck {
namespace {

using Evidence = AttentionEvidence;

Hypothesis<Evidence> follows_instead(Statement what, std::string declaration,
                                     std::function<void(Conventions&)> change) {
  return {with_remedy(std::move(what), std::move(declaration)),
          [change = std::move(change)](const Evidence& evidence) {
            Conventions other = evidence.conventions;
            change(other);
            return judge_fit(evidence.problem, expect(evidence.problem, other, evidence.results.lse),
                             evidence.results);
          }};
}

// The hypothesis, refuted wherever some LSE is not `like` that.
Hypothesis<Evidence> if_every_lse(bool (*like)(DType, float), const Hypothesis<Evidence>& hypothesis) {
  return {hypothesis.what, [=](const Evidence& evidence) {
            const auto is_like = [&](float lse) { return like(evidence.problem.dtype, lse); };
            return std::ranges::all_of(evidence.results.lse.values(), is_like) ? hypothesis.test(evidence)
                                                                               : Outcome::kFail;
          }};
}

Tensor<float> heads_for_rows(const Tensor<float>& tensor) {
  return with_rows_from(tensor, {tensor.batch(), tensor.rows(), tensor.heads(), tensor.columns()},
                        [](Index b, Index h, Index i) {
                          return std::array{b, i, h};
                        });
}

Outcome attends_across_heads(const Evidence& evidence) {
  const AttentionProblem& p = evidence.problem;
  const auto has_tensor = [&](const Feature* feature) {
    return feature->is_used(evidence.subject) && !feature->operands.empty();
  };
  // These have no meaning with the axes swapped.
  if (p.q.rows() % p.k.rows() != 0 || std::ranges::any_of(features(), has_tensor) ||
      !p.sampled_rows.empty() || p.mesh > 1)
    return Outcome::kInconclusive;
  Evidence swapped = evidence;
  AttentionProblem& other = swapped.problem;
  for (Tensor<float>* tensor : {&other.q, &other.k, &other.v, &swapped.results.out})
    *tensor = heads_for_rows(*tensor);
  if (evidence.subject.causal_align == CausalAlign::kBottomRight) other.q_offset = p.k.heads() - p.q.heads();
  swapped.results.lse = {};
  const Outcome fit = forward_fits(swapped, other);
  // With one head the result is V, as it is for a query that sees only itself.
  return fit == Outcome::kPass && p.k.heads() == 1 ? Outcome::kInconclusive : fit;
}

// Errors that all point toward zero are what tells truncation from any other loss of precision.
Hypothesis<Evidence> truncates(size_t output) {
  const auto shifted =
      returns_instead({}, output, [](const Evidence& evidence, size_t, double& exact, double& bound) {
        exact -= std::copysign(rounding_error(evidence.problem.dtype, std::abs(exact) + bound), exact);
      });
  // A truncated weight errs by up to twice as much as a rounded one.
  const auto doubled =
      returns_instead({}, output, [](const Evidence&, size_t, double&, double& bound) { bound *= 2; });
  return {{"truncated"_id, kOutputNames[output]}, [output, shifted, doubled](const Evidence& evidence) {
            // The channels of a row share its weights, and so err alike.
            constexpr Index kFewestRows = 48;
            Outcome fit = shifted.test(evidence);
            if (fit == Outcome::kFail) fit = doubled.test(evidence);
            const std::span got = each_output(evidence.results)[output]->values();
            const std::span exact = each_output(evidence.expected)[output]->exact.values();
            if (fit != Outcome::kPass) return fit;
            if (got.empty() || got.size() != exact.size()) return Outcome::kInconclusive;
            // An exact result has no direction, and one that underflows has only this one.
            Index smaller = 0, inexact = 0;
            for (size_t n = 0; n < got.size(); ++n) {
              if (got[n] == 0 || got[n] == exact[n]) continue;
              ++inexact;
              smaller += std::abs(got[n]) < std::abs(exact[n]) ? 1 : 0;
            }
            if (inexact < kFewestRows * each_output(evidence.results)[output]->columns())
              return Outcome::kInconclusive;
            if (4 * smaller >= 3 * inexact) return Outcome::kPass;
            const bool is_balanced =
                20 * smaller < 11 * inexact && evidence.subject.values == Values::kNormal;
            return is_balanced ? Outcome::kFail : Outcome::kInconclusive;
          }};
}

Outcome adds_to_row_sum(const Evidence& evidence, double epsilon) {
  const AttentionProblem& p = evidence.problem;
  const Tensor<double> scores = scores_of(p).whole;
  Expected out = evidence.expected.out;
  for_each_row(out.exact.shape(), [&](Index b, Index h, Index r) {
    const std::span row(scores.row(b, h, p.sampled_rows.empty() ? r : p.sampled_rows[r]), scores.columns());
    const double top = std::ranges::max(row);
    double sum = 0;
    for (const double score : row) sum += std::exp(score - top);
    for (Index c = 0; c < out.exact.columns() && top > -kInfinity; ++c)
      out.exact(b, h, r, c) *= sum / (sum + epsilon);
  });
  // A fit tells nothing where out was right anyway.
  const Outcome fit = judge_fit(p, {out}, {evidence.results.out});
  return fit == Outcome::kPass && !wrong_outputs(evidence)[kOutIndex] ? Outcome::kInconclusive : fit;
}

void add_lse_hypotheses(const Conventions& declared, AttentionHypotheses& list) {
  const bool base_2 = !declared.lse_in_base_2;
  list.push_back(follows_instead({"lse-base"_id, base_2 ? "2" : "e"},
                                 base_2 ? "lse_base=2" : "lse_base=\"e\"",
                                 [=](Conventions& other) { other.lse_in_base_2 = base_2; }));
  const auto empty_lse = [](Statement what, const char* name, EmptyLse convention) {
    return follows_instead(std::move(what), fmt::format("empty_lse=\"{}\"", name),
                           [=](Conventions& other) { other.empty_lse = convention; });
  };
  list.push_back(empty_lse({"empty-lse"_id, "+inf"}, "+inf", EmptyLse::kPlusInf));
  list.push_back(empty_lse({"empty-lse"_id, "-inf"}, "-inf", EmptyLse::kMinusInf));
  list.push_back(if_every_lse([](DType, float lse) { return !std::isinf(lse); },
                              empty_lse("empty-lse-finite"_id, "any", EmptyLse::kAny)));
  const auto rounded = [](const Evidence& evidence, size_t, double& exact, double& bound) {
    if (std::isfinite(exact)) bound += rounding_error(evidence.problem.dtype, std::abs(exact) + bound);
  };
  list.push_back(if_every_lse([](DType type, float lse) { return round_to(type, lse) == lse; },
                              returns_instead({"rounded"_id, "lse"}, kLseIndex, rounded)));
}

}  // namespace

Hypothesis<Evidence> returns_instead(Statement what, size_t output,
                                     std::function<void(const Evidence&, size_t, double&, double&)> change) {
  return {std::move(what), [output, change = std::move(change)](const Evidence& evidence) {
            PerOutput<Expected> other = evidence.expected;
            Expected& changed = *each_output(other)[output];
            for (size_t n = 0; n < changed.exact.values().size(); ++n)
              change(evidence, n, changed.exact.values()[n], changed.bound.values()[n]);
            Results judged{evidence.results.out};
            *each_output(judged)[output] = *each_output(evidence.results)[output];
            return judge_fit(evidence.problem, other, judged);
          }};
}

AttentionHypotheses result_hypotheses(const Case& c, const Conventions& declared, size_t output) {
  AttentionHypotheses list;
  if (output == kLseIndex) {
    add_lse_hypotheses(declared, list);
    return list;
  }
  list.push_back(follows_instead("empty-row-mean"_id, "empty_rows=\"mean\"",
                                 [](Conventions& other) { other.model.empty_rows = EmptyRows::kMean; }));
  list.push_back(follows_instead("empty-row-zero"_id, "empty_rows=\"zero\"",
                                 [](Conventions& other) { other.model.empty_rows = EmptyRows::kZero; }));
  list.push_back(truncates(output));
  if (output == kOutIndex) {
    for (const double epsilon : {1e-3, 1e-4, 1e-5, 1e-6})
      list.push_back({{"row-sum-epsilon"_id, epsilon},
                      [=](const Evidence& piece) { return adds_to_row_sum(piece, epsilon); }});
    list.push_back(
        {with_remedy("across-heads"_id, c.layout == Layout::kBshd ? "layout=\"bhsd\"" : "layout=\"bshd\""),
         attends_across_heads});
  }

  const auto add_factor = [&](bool applies, StatementId id, double (*factor)(const AttentionProblem&)) {
    if (!applies) return;
    list.push_back(returns_instead({id, kOutputNames[output]}, output,
                                   [=](const Evidence& evidence, size_t, double& exact, double& bound) {
                                     exact *= factor(evidence.problem);
                                     bound *= std::abs(factor(evidence.problem));
                                   }));
  };
  add_factor(true, "result-negated"_id, [](const AttentionProblem&) { return -1.0; });
  add_factor(true, "result-lacks-scale"_id,
             [](const AttentionProblem& p) { return p.scale == 0 ? 1.0 : 1.0 / p.scale; });
  add_factor(true, "result-times-scale"_id, [](const AttentionProblem& p) { return double{p.scale}; });
  add_factor(c.mesh > 1, "result-over-ranks"_id,
             [](const AttentionProblem& p) { return 1 / static_cast<double>(p.mesh); });
  add_factor(c.mesh > 1, "result-times-ranks"_id,
             [](const AttentionProblem& p) { return static_cast<double>(p.mesh); });
  add_factor(c.kv_heads != c.heads, "result-over-group"_id,
             [](const AttentionProblem& p) { return 1 / static_cast<double>(p.group()); });
  return list;
}

}  // namespace attncheck
