// Other gradients that a kernel might compute from a right forward pass.
#include <fmt/format.h>

#include <cmath>
#include <numeric>

#include "fuzz/diagnosis/evidence.hpp"
#include "reference/masks.hpp"
#include "reference/roundings.hpp"

namespace attncheck {
namespace {

using Evidence = AttentionEvidence;

// All that one query and one key add to the gradients. A hypothesis changes it.
struct Share {
  const AttentionProblem& problem;
  Index h, i, n;
  double dp, delta;
  double dot, bias, alibi, lse;
  double cap;         // for the score
  bool capped_slope;  // whether dS has the softcap's derivative
  bool counts;

  double tanh() const { return std::tanh(dot / cap); }
  double p() const {
    return counts && lse > -kInfinity ? std::exp((cap > 0 ? cap * tanh() : dot) + bias - alibi - lse) : 0;
  }
  double gain() const { return p() * problem.scale * (cap > 0 && capped_slope ? 1 - tanh() * tanh() : 1); }
  double ds() const { return gain() * (dp - delta); }
};

using Change = std::function<void(Share&)>;

double inner(const float* a, const auto* b, Index count) { return std::inner_product(a, a + count, b, 0.0); }

// Moves the expected gradients by what the change makes of each share. The bound grows by the roundings of
// the difference: those of P, Delta, dS and the result.
void apply_change(const Evidence& evidence, const Change& change, PerOutput<Expected>& expected) {
  const AttentionProblem& p = evidence.problem;
  const Tensor<uint8_t> visible = visibility(p);
  const double rounding = compound(4, unit_roundoff(p.dtype)) + kExpError;
  const auto move = [&](Expected& gradient, Index b, Index h, Index row, double weight, double size,
                        const float* operand) {
    for (Index c = 0; size != 0 && c < gradient.exact.columns(); ++c) {
      gradient.exact(b, h, row, c) += weight * operand[c];
      gradient.bound(b, h, row, c) += rounding * std::abs(size * operand[c]);
    }
  };
  const double log_base = evidence.conventions.lse_in_base_2 ? std::log(2.0) : 1;
  for_each_row(p.q.shape(), [&](Index b, Index h, Index i) {
    const Index kv_head = h / p.group();
    const float* d_out = p.d_out.row(b, h, i);
    const double delta = inner(d_out, expected.out.exact.row(b, h, i), p.v.columns());
    const double delta_size =
        std::inner_product(d_out, d_out + p.v.columns(), expected.out.bound.row(b, h, i), 0.0, std::plus{},
                           [&](double x, double bound) { return std::abs(x) * bound / rounding; });
    for (Index n = 0; n < p.k.rows(); ++n) {
      const double distance = std::abs(static_cast<double>(query_position(p, i) - n));
      const Share right{p,
                        h,
                        i,
                        n,
                        inner(d_out, p.v.row(b, kv_head, n), p.v.columns()),
                        delta,
                        p.scale * inner(p.q.row(b, h, i), p.k.row(b, kv_head, n), p.q.columns()),
                        p.bias.empty() ? 0 : p.bias(b, h, i, n),
                        p.alibi_slopes.empty() ? 0 : p.alibi_slopes[h] * distance,
                        log_base * expected.lse.exact(b, h, i, 0),
                        p.softcap.value_or(0),
                        true,
                        visible(b, h, i, n) != 0};
      Share other = right;
      change(other);
      const double ds = other.ds() - right.ds();
      const double ds_size = std::abs(ds) + std::abs(other.gain() - right.gain()) * delta_size;
      move(expected.dq, b, h, i, ds, ds_size, p.k.row(b, kv_head, n));
      move(expected.dk, b, kv_head, n, ds, ds_size, p.q.row(b, h, i));
      move(expected.dv, b, kv_head, n, other.p() - right.p(), other.p() - right.p(), d_out);
    }
  });
}

// The change may have reached only some of the gradients, so only the wrong ones are held against it.
Hypothesis<Evidence> differentiates_instead(std::string text, Change change) {
  return {std::move(text), [change = std::move(change)](const Evidence& evidence) {
            if (!evidence.problem.sampled_rows.empty()) return Outcome::kInconclusive;
            PerOutput<Expected> other = evidence.expected;
            apply_change(evidence, change, other);
            Results judged = evidence.results;
            const auto wrong = wrong_outputs(evidence);
            for (size_t output = 1; output < wrong.size(); ++output) {
              if (!wrong[output]) *each_output(judged)[output] = {};
            }
            return judge_attention(evidence.problem, other, judged).outcome;
          }};
}

}  // namespace

AttentionHypotheses gradient_hypotheses(const Case& c) {
  AttentionHypotheses list;
  const auto add = [&](bool applies, std::string text, Change change) {
    if (applies) list.push_back(differentiates_instead(std::move(text), std::move(change)));
  };
  const auto leaves_out = [&](bool applies, const std::string& what,
                              const std::function<bool(const Share&)>& left_out) {
    add(applies, fmt::format("The wrong gradients leave out {}.", what),
        [=](Share& s) { s.counts = s.counts && !left_out(s); });
  };
  add(true, "Delta = rowsum(dO * O) is left out of dS.", [](Share& s) { s.delta = 0; });
  add(c.softcap.has_value(), "The softcap's derivative is left out of dS.",
      [](Share& s) { s.capped_slope = false; });
  add(c.softcap.has_value(), "The backward pass computes its scores without the softcap.",
      [](Share& s) { s.cap = 0; });
  add(c.bias != Bias::kNone, "The backward pass computes its scores without the bias.",
      [](Share& s) { s.bias = 0; });
  add(c.alibi != Alibi::kNone, "The backward pass computes its scores without ALiBi.",
      [](Share& s) { s.alibi = 0; });
  add(true, "The backward pass does not mask: hidden keys take part.", [](Share& s) { s.counts = true; });

  leaves_out(true, "the last query", [](const Share& s) { return s.i == s.problem.q.rows() - 1; });
  leaves_out(true, "the last key", [](const Share& s) { return s.n == s.problem.k.rows() - 1; });
  leaves_out(c.causal, "the causal diagonal",
             [](const Share& s) { return s.n == query_position(s.problem, s.i); });
  leaves_out(c.prefix > 0, "the keys that only the prefix makes visible",
             [](const Share& s) { return s.n > query_position(s.problem, s.i); });
  leaves_out(c.window_left.has_value(), "the window's leftmost key", [](const Share& s) {
    return s.n == query_position(s.problem, s.i) - s.problem.window_left.value_or(0);
  });
  leaves_out(c.window_right.has_value(), "the window's rightmost key", [](const Share& s) {
    return s.n == query_position(s.problem, s.i) + s.problem.window_right.value_or(0);
  });
  const bool grouped = c.kv_heads != c.heads;
  leaves_out(grouped, "every query head of a group but the last",
             [](const Share& s) { return (s.h + 1) % s.problem.group() != 0; });
  leaves_out(grouped, "every query head of a group but the first",
             [](const Share& s) { return s.h % s.problem.group() != 0; });
  const auto rank_of = [](Index token, Index length, const Share& s) {
    return token / ceil_div(length, s.problem.mesh);
  };
  const auto query_rank = [=](const Share& s) { return rank_of(s.i, s.problem.q.rows(), s); };
  leaves_out(c.mesh > 1, "every rank but the last",
             [=](const Share& s) { return query_rank(s) != s.problem.mesh - 1; });
  leaves_out(c.mesh > 1, "every rank but the first", [=](const Share& s) { return query_rank(s) != 0; });
  leaves_out(c.mesh > 1, "what other ranks add to a rank's keys",
             [=](const Share& s) { return query_rank(s) != rank_of(s.n, s.problem.k.rows(), s); });
  for (const Index tile : {16, 32, 64, 128}) {
    leaves_out(true, fmt::format("the queries after the last multiple of {}", tile),
               [=](const Share& s) { return s.i >= s.problem.q.rows() / tile * tile; });
    leaves_out(true, fmt::format("the keys after the last multiple of {}", tile),
               [=](const Share& s) { return s.n >= s.problem.k.rows() / tile * tile; });
    leaves_out(true, fmt::format("the last key of each tile of {}", tile),
               [=](const Share& s) { return s.n % tile == tile - 1; });
  }
  return list;
}

}  // namespace attncheck
