// Other gradients that a kernel might compute from a right forward pass.
#include <fmt/format.h>

#include <cmath>
#include <numeric>

#include "fuzz/probe/hypotheses.hpp"
#include "fuzz/probe/least_squares.hpp"
#include "reference/masks.hpp"
#include "reference/roundings.hpp"
#include "reference/shards.hpp"

namespace attncheck {
namespace {

using Evidence = AttentionEvidence;

double inner(const float* a, const auto* b, Index count) { return std::inner_product(a, a + count, b, 0.0); }

// All that one query and one key add to the gradients. A hypothesis changes it.
struct Share {
  const AttentionProblem& problem;
  Index b, h, i, n;
  double dp, delta, lse;
  Terms terms;
  bool capped_slope;  // whether dS has the softcap's derivative
  double times;       // how often it is counted
  std::span<const float> d_out;
  const double* out;
  const Tensor<double>& lses;

  double p() const { return times > 0 && lse > -kInfinity ? times * std::exp(terms.score() - lse) : 0; }
  double gain() const {
    const double tanh = terms.cap > 0 && capped_slope ? terms.capped(terms.scale * terms.dot) / terms.cap : 0;
    return p() * terms.scale * (1 - tanh * tanh);
  }
  double ds() const { return gain() * (dp - delta); }
  double delta_over(Index channels) const {
    return inner(d_out.data(), out, std::min(channels, std::ssize(d_out)));
  }
  ShardPlan queries() const { return {problem.q.rows(), problem.mesh, 1, problem.shard_order}; }
  Index query_rank() const { return queries().locate(i).rank; }
  Index key_rank() const {
    return ShardPlan(problem.k.rows(), problem.mesh, 1, problem.shard_order).locate(n).rank;
  }
};

using Change = std::function<void(Share&)>;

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
  Tensor<double> lses = expected.lse.exact;
  for (double& lse : lses.values())
    lse = std::isinf(lse) ? -kInfinity : evidence.conventions.lse_in_base_2 ? lse * std::log(2.0) : lse;
  for_each_row(p.q.shape(), [&](Index b, Index h, Index i) {
    const Index kv_head = h / p.group();
    const float* d_out = p.d_out.row(b, h, i);
    const double delta = inner(d_out, expected.out.exact.row(b, h, i), p.v.columns());
    const double delta_size =
        std::inner_product(d_out, d_out + p.v.columns(), expected.out.bound.row(b, h, i), 0.0, std::plus{},
                           [&](double x, double bound) { return std::abs(x) * bound / rounding; });
    for (Index n = 0; n < p.k.rows(); ++n) {
      const Share right{p,
                        b,
                        h,
                        i,
                        n,
                        inner(d_out, p.v.row(b, kv_head, n), p.v.columns()),
                        delta,
                        lses(b, h, i, 0),
                        terms_of(p, b, h, i, n),
                        true,
                        visible(b, h, i, n) != 0 ? 1.0 : 0.0,
                        {d_out, static_cast<size_t>(p.v.columns())},
                        expected.out.exact.row(b, h, i),
                        lses};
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

// The change may have reached only some of the gradients, so only the `judged` ones are held against it.
Outcome gradients_fit(const Evidence& evidence, const Change& change,
                      const std::array<bool, kOutputNames.size()>& judged) {
  if (!evidence.problem.sampled_rows.empty()) return Outcome::kInconclusive;
  PerOutput<Expected> other = evidence.expected;
  apply_change(evidence, change, other);
  Results results = evidence.results;
  for (size_t output = kLseIndex; output < judged.size(); ++output) {
    if (!judged[output]) *each_output(results)[output] = {};
  }
  return judge_fit(evidence.problem, other, results);
}

// The wrong gradients are held against a change. If all are right, any of them may refute it.
Outcome wrong_gradients_fit(const Evidence& evidence, const Change& change) {
  std::array judged = wrong_outputs(evidence);
  if (std::ranges::count(judged, true) == 0) std::fill(judged.begin() + kDqIndex, judged.end(), true);
  return gradients_fit(evidence, change, judged);
}

// Whether dQ fits once each row gets the amount of `change` that suits it best. The change must be linear.
bool fits_row_by_row(const Evidence& evidence, const std::function<void(Share&, double)>& change,
                     double least_amount) {
  PerOutput<Expected> moved = evidence.expected;
  apply_change(
      evidence, [&](Share& s) { change(s, 1); }, moved);
  const Expected& dq = evidence.expected.dq;
  Tensor<double> amounts(evidence.problem.lse_shape());
  for_each_row(amounts.shape(), [&](Index b, Index h, Index i) {
    LeastSquares fit;
    for (Index c = 0; c < dq.exact.columns(); ++c) {
      fit.add(evidence.results.dq(b, h, i, c) - dq.exact(b, h, i, c),
              moved.dq.exact(b, h, i, c) - dq.exact(b, h, i, c), dq.bound(b, h, i, c));
    }
    amounts(b, h, i, 0) = std::max(fit.multiple(), least_amount);
  });
  return gradients_fit(evidence, [&](Share& s) { change(s, amounts(s.b, s.h, s.i, 0)); },
                       {false, false, true, false, false}) != Outcome::kFail;
}

// The squared errors of dQ, in units of its bound, against a Delta that is made from the kernel's own out.
double misfit_of_dq(const Evidence& evidence, bool rounds_products, bool rounds_sum) {
  const DType type = evidence.problem.dtype;
  Tensor<double> deltas(evidence.problem.lse_shape());
  for_each_row(deltas.shape(), [&](Index b, Index h, Index i) {
    float sum = 0;
    for (Index c = 0; c < evidence.results.out.columns(); ++c) {
      const float product = evidence.results.out(b, h, i, c) * evidence.problem.d_out(b, h, i, c);
      sum += rounds_products ? round_to(type, product) : product;
    }
    deltas(b, h, i, 0) = rounds_sum ? round_to(type, sum) : sum;
  });
  PerOutput<Expected> moved = evidence.expected;
  apply_change(
      evidence, [&](Share& s) { s.delta = deltas(s.b, s.h, s.i, 0); }, moved);
  double misfit = 0;
  for (size_t n = 0; n < moved.dq.exact.values().size(); ++n) {
    const double bound = evidence.expected.dq.bound.values()[n];
    if (bound > 0 && bound < kInfinity)
      misfit += std::pow((evidence.results.dq.values()[n] - moved.dq.exact.values()[n]) / bound, 2);
  }
  return misfit;
}

void add_mesh_changes(const std::function<void(std::string, Change)>& add) {
  for (const bool last : {true, false}) {
    add(fmt::format("The backward pass uses the LSE of the {} rank on every rank.", last ? "last" : "first"),
        [=](Share& s) {
          const int32_t token =
              s.queries().positions(last ? s.problem.mesh - 1 : 0)[s.queries().locate(s.i).slot];
          s.lse = token < 0 ? -kInfinity : s.lses(s.b, s.h, token, 0);
        });
  }
  add("A rank without queries adds the dK and dV of the rank before it again.", [](Share& s) {
    const double once = s.times;
    for (Index rank = s.query_rank() + 1; rank < s.problem.mesh && s.queries().valid_length(rank) == 0;
         ++rank)
      s.times += once;
  });
}

}  // namespace

Outcome gradient_fits_mask(const Evidence& evidence, size_t output, const Tensor<uint8_t>& visible) {
  std::array<bool, kOutputNames.size()> judged{};
  judged[output] = true;
  return gradients_fit(
      evidence,
      [&](Share& s) {
        s.times = visible(s.b, s.h, s.i, s.n);
        if (std::isinf(s.terms.bias)) s.terms.bias = 0;
      },
      judged);
}

Hypothesis<Evidence> differentiates_instead(const OtherProblem& other) {
  return {"In the backward pass: " + other.text,
          [change = other.change](const Evidence& evidence) {
            const AttentionProblem& own = evidence.problem;
            AttentionProblem changed = own;
            change(changed);
            // The shares still go to the rows of this problem.
            if (changed.k.shape() != own.k.shape()) return Outcome::kFail;
            const Tensor<uint8_t> visible = visibility(changed);
            const auto take_scores = [&](Share& s) {
              s.terms = terms_of(changed, s.b, s.h, s.i, s.n);
              s.times = visible(s.b, s.h, s.i, s.n);
            };
            return wrong_gradients_fit(evidence, take_scores);
          },
          "", other.family.empty() ? "" : "In the backward pass: " + other.family};
}

std::string wrong_row_statistic(std::span<const Evidence> failing) {
  // One free number for each row fits a few channels or keys, and any faint error.
  const bool telling = std::ranges::any_of(failing, [](const Evidence& piece) {
    const Case& c = piece.subject;
    return std::min({c.head_dim, c.q_len, c.kv_len}) >= 6 && piece.problem.sampled_rows.empty() &&
           judge_attention(piece.problem, piece.expected, piece.results).error_over_bound[kDqIndex] >= 2;
  });
  const auto is_ever_wrong = [&](size_t output) {
    return std::ranges::any_of(failing, [=](const Evidence& piece) { return wrong_outputs(piece)[output]; });
  };
  if (!telling || !is_ever_wrong(kDkIndex)) return {};
  const bool lse = is_ever_wrong(kDvIndex);
  const bool fits = std::ranges::all_of(failing, [=](const Evidence& piece) {
    // A row that is left out is another mistake.
    return lse ? fits_row_by_row(
                     piece, [](Share& s, double more) { s.times *= 1 + more; }, -0.999)
               : fits_row_by_row(
                     piece, [](Share& s, double more) { s.delta += more; }, -kInfinity);
  });
  if (!fits) return {};
  return lse ? "Each row of dq is right but for a factor of its own, as when the backward pass has a wrong "
               "LSE."
             : "Delta = rowsum(dO * O) is wrong or too coarse: another Delta for each row accounts for dq.";
}

bool shows_rounded_delta(std::span<const Evidence> failing) {
  const auto misfit = [&](bool rounds_products, bool rounds_sum) {
    double sum = 0;
    for (const Evidence& piece : failing) {
      if (piece.problem.sampled_rows.empty()) sum += misfit_of_dq(piece, rounds_products, rounds_sum);
    }
    return sum;
  };
  return std::min({misfit(true, true), misfit(true, false), misfit(false, true)}) < misfit(false, false) / 4;
}

AttentionHypotheses gradient_hypotheses(const Case& c) {
  AttentionHypotheses list;
  const auto add = [&](bool applies, std::string text, Change change) {
    if (!applies) return;
    list.push_back({std::move(text), [change = std::move(change)](const Evidence& evidence) {
                      return wrong_gradients_fit(evidence, change);
                    }});
  };
  const auto leaves_out = [&](bool applies, const std::string& what,
                              const std::function<bool(const Share&)>& left_out) {
    add(applies, fmt::format("The wrong gradients leave out {}.", what),
        [=](Share& s) { s.times = left_out(s) ? 0 : s.times; });
  };
  add(true, "Delta = rowsum(dO * O) is left out of dS.", [](Share& s) { s.delta = 0; });
  add(c.softcap.has_value(), "The softcap's derivative is left out of dS.",
      [](Share& s) { s.capped_slope = false; });
  for (const Index channels : {16, 32, 64, 128, 256, 512}) {
    add(c.v_head_dim > channels,
        fmt::format("Delta = rowsum(dO * O) covers only the first {} channels.", channels),
        [=](Share& s) { s.delta = s.delta_over(channels); });
  }
  add(c.v_head_dim > c.head_dim, "Delta = rowsum(dO * O) covers head_dim channels, not v_head_dim.",
      [](Share& s) { s.delta = s.delta_over(s.problem.q.columns()); });
  add(c.dtype != DType::kFp32, "The backward pass rounds LSE to the input type.",
      [](Share& s) { s.lse = round_to(s.problem.dtype, static_cast<float>(s.lse)); });
  add(true, "The backward pass takes LSE for one in base 2.", [](Share& s) { s.lse *= std::log(2.0); });
  add(true, "The backward pass takes an LSE in base 2 for one in base e.",
      [](Share& s) { s.lse /= std::log(2.0); });
  if (c.mesh > 1)
    add_mesh_changes([&](std::string text, Change change) { add(true, std::move(text), std::move(change)); });

  leaves_out(true, "the last query", [](const Share& s) { return s.i == s.problem.q.rows() - 1; });
  leaves_out(true, "the last key", [](const Share& s) { return s.n == s.problem.k.rows() - 1; });
  leaves_out(c.causal, "the causal diagonal",
             [](const Share& s) { return s.n == query_position(s.problem, s.i); });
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
  leaves_out(c.mesh > 1, "every rank but the last",
             [](const Share& s) { return s.query_rank() != s.problem.mesh - 1; });
  leaves_out(c.mesh > 1, "every rank but the first", [](const Share& s) { return s.query_rank() != 0; });
  leaves_out(c.mesh > 1, "what other ranks add to a rank's keys",
             [](const Share& s) { return s.query_rank() != s.key_rank(); });
  for (const Index tile : {16, 32, 64, 128}) {
    leaves_out(c.q_len > tile, fmt::format("the queries after the last multiple of {}", tile),
               [=](const Share& s) { return s.i >= s.problem.q.rows() / tile * tile; });
    leaves_out(c.kv_len > tile, fmt::format("the keys after the last multiple of {}", tile),
               [=](const Share& s) { return s.n >= s.problem.k.rows() / tile * tile; });
    leaves_out(true, fmt::format("the last key of each tile of {}", tile),
               [=](const Share& s) { return s.n % tile == tile - 1; });
  }
  return list;
}

}  // namespace attncheck
