// Other conventions and roundings that a kernel's results might follow.
#include <fmt/format.h>

#include <cmath>

#include "fuzz/probe/hypotheses.hpp"

namespace attncheck {
namespace {

using Evidence = AttentionEvidence;

Hypothesis<Evidence> follows_instead(std::string text, const char* declaration,
                                     std::function<void(Conventions&)> change) {
  return {std::move(text),
          [change = std::move(change)](const Evidence& evidence) {
            Conventions other = evidence.conventions;
            change(other);
            return judge_fit(evidence.problem, expect(evidence.problem, other, evidence.results.lse),
                             evidence.results);
          },
          fmt::format("declare {}", declaration)};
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
            return judge_fit(evidence.problem, other, judged);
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
  // These have no meaning with the axes swapped.
  if (p.q.rows() % p.k.rows() != 0 || !p.q_segments.empty() || !p.kv_lens.empty() || !p.mask.empty() ||
      !p.bias.empty() || !p.alibi_slopes.empty() || !p.sampled_rows.empty() || p.mesh > 1)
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
      returns_instead("", output, [](const Evidence& evidence, double& exact, double& bound) {
        exact -= std::copysign(rounding_error(evidence.problem.dtype, std::abs(exact) + bound), exact);
      });
  // A truncated weight errs by up to twice as much as a rounded one.
  const auto doubled =
      returns_instead("", output, [](const Evidence&, double&, double& bound) { bound *= 2; });
  return {fmt::format(
              "{} errs toward zero, as if it or the weights in it were truncated, not rounded to nearest.",
              kOutputNames[output]),
          [output, shifted, doubled](const Evidence& evidence) {
            // The channels of a row share its weights, and so err alike.
            constexpr Index kFewestRows = 48;
            Outcome fit = shifted.test(evidence);
            if (fit == Outcome::kFail) fit = doubled.test(evidence);
            const std::span got = each_output(evidence.results)[output]->values();
            const std::span exact = each_output(evidence.expected)[output]->exact.values();
            if (fit != Outcome::kPass) return fit;
            const Index rows = std::ssize(got) / each_output(evidence.results)[output]->columns();
            if (rows < kFewestRows || got.size() != exact.size()) return Outcome::kInconclusive;
            Index smaller = 0;
            for (size_t n = 0; n < got.size(); ++n) smaller += std::abs(got[n]) <= std::abs(exact[n]) ? 1 : 0;
            return 4 * smaller >= 3 * std::ssize(got) ? Outcome::kPass : Outcome::kInconclusive;
          }};
}

// Calls visit(b, h, r, i, top, sum) for each judged row r, of query i, that sees a key. The sum is of
// exp(score - top).
template <class Visit>
void for_each_row_sum(const Evidence& evidence, const Visit& visit) {
  const AttentionProblem& p = evidence.problem;
  const Tensor<double> scores = visible_scores(p);
  for_each_row(evidence.expected.out.exact.shape(), [&](Index b, Index h, Index r) {
    const Index i = p.sampled_rows.empty() ? r : p.sampled_rows[r];
    const std::span row(scores.row(b, h, i), static_cast<size_t>(scores.columns()));
    const double top = std::ranges::max(row);
    double sum = 0;
    for (const double score : row) sum += std::exp(score - top);
    if (top > -kInfinity) visit(b, h, r, i, top, sum);
  });
}

Outcome adds_to_row_sum(const Evidence& evidence, double epsilon) {
  PerOutput<Expected> other{evidence.expected.out, {}, {}, {}, {}};
  for_each_row_sum(evidence, [&](Index b, Index h, Index r, Index, double, double sum) {
    for (Index c = 0; c < other.out.exact.columns(); ++c)
      other.out.exact(b, h, r, c) *= sum / (sum + epsilon);
  });
  // A fit tells nothing where out was right anyway.
  const Outcome fit = judge_fit(evidence.problem, other, {evidence.results.out, {}, {}, {}, {}});
  return fit == Outcome::kPass && !wrong_outputs(evidence)[kOutIndex] ? Outcome::kInconclusive : fit;
}

// LSE gives the kernel's row sum away, and that is then a number of the input type.
Outcome rounds_row_sum(const Evidence& evidence) {
  const DType type = evidence.problem.dtype;
  if (evidence.results.lse.empty() || type == DType::kFp32) return Outcome::kFail;
  const double log_base = evidence.conventions.lse_in_base_2 ? std::log(2.0) : 1;
  Index telling = 0;
  bool fits = true;
  for_each_row_sum(evidence, [&](Index b, Index h, Index, Index i, double top, double sum) {
    const double noise = 0x1p-19 * (std::abs(top) + 8);
    const auto is_narrow = [&](double value) {
      return std::abs(round_to(type, static_cast<float>(value)) / value - 1) < noise;
    };
    const double own = std::exp(log_base * evidence.results.lse(b, h, i, 0) - top);
    fits = fits && is_narrow(own) && std::abs(own / sum - 1) < 0.25;
    telling += is_narrow(sum) ? 0 : 1;
  });
  return !fits ? Outcome::kFail : telling >= 16 ? Outcome::kPass : Outcome::kInconclusive;
}

void add_empty_lse_hypotheses(AttentionHypotheses& list) {
  for (const auto& [convention, name] :
       {std::pair{EmptyLse::kPlusInf, "+inf"}, std::pair{EmptyLse::kMinusInf, "-inf"}}) {
    list.push_back(follows_instead(fmt::format("The LSE of an empty row is {}.", name),
                                   fmt::format("empty_lse=\"{}\"", name).c_str(),
                                   [value = convention](Conventions& other) { other.empty_lse = value; }));
  }
  const Hypothesis<Evidence> any =
      follows_instead("The LSE of an empty row is not infinite.", "empty_lse=\"any\"",
                      [](Conventions& other) { other.empty_lse = EmptyLse::kAny; });
  list.push_back({any.text,
                  [any](const Evidence& evidence) {
                    const bool infinite = std::ranges::any_of(evidence.results.lse.values(),
                                                              [](float lse) { return std::isinf(lse); });
                    return infinite ? Outcome::kFail : any.test(evidence);
                  },
                  any.remedy});
}

void add_lse_hypotheses(const Conventions& declared, AttentionHypotheses& list) {
  const bool base_2 = !declared.lse_in_base_2;
  list.push_back(follows_instead(base_2 ? "LSE is in base 2." : "LSE is in base e.",
                                 base_2 ? "lse_base=2" : "lse_base=math.e",
                                 [=](Conventions& other) { other.lse_in_base_2 = base_2; }));
  add_empty_lse_hypotheses(list);
  list.push_back({"LSE is rounded to the input type.", [](const Evidence& evidence) {
                    const DType type = evidence.problem.dtype;
                    const bool narrow = std::ranges::all_of(
                        evidence.results.lse.values(), [&](float lse) { return round_to(type, lse) == lse; });
                    const auto rounded = [type](const Evidence&, double& exact, double& bound) {
                      if (std::isfinite(exact)) bound += rounding_error(type, std::abs(exact) + bound);
                    };
                    return narrow ? returns_instead("", kLseIndex, rounded).test(evidence) : Outcome::kFail;
                  }});
}

}  // namespace

Hypothesis<Evidence> narrow_row_sum() {
  return {"The row sum is rounded to the input type.", rounds_row_sum};
}

AttentionHypotheses result_hypotheses(const Case& c, const Conventions& declared, size_t first_wrong_output) {
  const size_t output = first_wrong_output;
  AttentionHypotheses list;
  if (!is_gradient(output)) {
    list.push_back(narrow_row_sum());
    for (const char* epsilon : {"1e-3", "1e-4", "1e-5", "1e-6"}) {
      list.push_back({fmt::format("{} is added to the row sum before the division.", epsilon),
                      [size = std::stod(epsilon)](const Evidence& evidence) {
                        return adds_to_row_sum(evidence, size);
                      }});
    }
  }
  if (output == kLseIndex) {
    add_lse_hypotheses(declared, list);
    return list;
  }
  list.push_back(follows_instead("An empty row is the mean of V.", "empty_rows=\"mean\"",
                                 [](Conventions& other) { other.model.empty_rows = EmptyRows::kMean; }));
  list.push_back(follows_instead("An empty row is zero.", "empty_rows=\"zero\"",
                                 [](Conventions& other) { other.model.empty_rows = EmptyRows::kZero; }));
  list.push_back(truncates(output));
  if (output == kOutIndex) {
    list.push_back({"Heads and tokens are taken for each other: attention runs across the heads.",
                    attends_across_heads,
                    fmt::format("declare layout=\"{}\"", c.layout == Layout::kBshd ? "bhsd" : "bshd")});
  }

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

}  // namespace attncheck
