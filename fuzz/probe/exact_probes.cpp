// Inputs on which a kernel must be right, however it rounds its sums.
#include "fuzz/case/draws.hpp"
#include "fuzz/probe/probe_inputs.hpp"
#include "fuzz/probe/rounding_probes.hpp"
#include "reference/exact.hpp"

namespace attncheck {
namespace {

// Each query has a channel in which two keys are 0. The others lie so far below that float32 loses them.
void place_two_needles(ProbeInputs& inputs, const Draw& draw) {
  constexpr double kKey = 64;
  AttentionProblem& p = inputs.p;
  const Tensor<uint8_t> visible = visibility(p);
  const Index last = p.k.columns() - 1, count = inputs.v_is_in_k() ? 1 : ceil_div(p.k.columns(), 2);
  fill_by_row(p.q, [&](Index h, Index i, Index c) {
    return c == last - 2 * ((h * p.q.rows() + i) % count) ? kProbeLevel / kKey / p.scale : 0;
  });
  fill_by_row(p.k, [&](Index h, Index n, Index c) {
    return (last - c) % 2 == 0 || draw[h][n][c].one_in(2) ? -kKey : kKey;
  });
  for (Index channel = 0; channel < count; ++channel) {
    const Index i = (channel + count * draw[-1][channel].below(ceil_div(p.q.rows(), count))) % p.q.rows();
    const std::vector<Index> seen = keys_seen(visible, i);
    for (Index needle = 0; needle < 2 && !seen.empty(); ++needle) {
      const Index n = seen[draw[-2][channel][needle].below(std::ssize(seen))];
      for_each_row({p.k.batch(), p.k.heads(), 1, 1},
                   [&](Index b, Index h, Index) { p.k(b, h, n, last - 2 * channel) = 0; });
    }
  }
  fill_by_row(p.v, [&](Index h, Index n, Index c) {
    return std::array{-2, -1, 1, 2}[draw[-3][h][n][c].below(4)];
  });
}

// Rounded sums would hide a key too many or too few in a long row, but not in a channel of V that it has to
// itself.
bool sums_the_right_keys(ProbeInputs inputs, const Precision& precision) {
  constexpr Index kMostCalls = 32;
  AttentionProblem& p = inputs.p;
  const Index width = p.v.columns(), calls = std::min(ceil_div(p.v.rows(), width), kMostCalls);
  p.d_out = p.d_lse = {};
  for (Tensor<float>* tensor : {&p.q, &p.k})
    fill_by_row(*tensor, [&](Index, Index, Index c) { return c == p.k.columns() - 1 ? 1 : 0; });
  for (Index call = 0; call < calls; ++call) {
    fill_by_row(p.v,
                [&](Index, Index n, Index c) { return n % (calls * width) == call * width + c ? 1 : 0; });
    const Results results{inputs.call().out};
    if (judge_attention(p, inputs.expected_under(precision), results).failed()) return false;
  }
  return true;
}

}  // namespace

bool is_right_where_exact(Runner& runner, const AttentionEvidence& piece, const Precision& precision) {
  Precision unavoided;
  for (const auto flag : kRoundingsOfScores) unavoided.*flag = precision.*flag;
  unavoided.lse = precision.lse;
  unavoided.v_scaled = precision.v_scaled;
  ProbeInputs inputs(runner, piece);
  if (!sums_the_right_keys(inputs, precision)) return false;
  AttentionProblem& p = inputs.p;
  if (!inputs.v_is_in_k() && !piece.subject.new_keys && p.v_scale.rows() <= 1)
    p.v_scale = piece.problem.v_scale;
  for (Index trial = 0; trial < kProbeTrials; ++trial) {
    const Draw draw(trial, Stream::kFamily);
    place_two_needles(inputs, draw);
    // A row that sees no needle has a long sum, and is not judged.
    const Tensor<double> lse = exact_attention(p, piece.conventions.model.empty_rows).lse;
    const auto sees_a_needle = [&](Index b, Index h, Index i) {
      return i < p.q_len(b) && lse(b, h, i, 0) > -1;
    };
    // With one query for each head of keys, no gradient is a long sum either.
    for_each_row(p.d_out.shape(), [&](Index b, Index h, Index i) {
      const bool is_chosen =
          h % p.group() * p.q.rows() + i == draw[b][h / p.group()].below(p.group() * p.q.rows());
      p.d_out(b, h, i, 0) = is_chosen && sees_a_needle(b, h, i) ? 1 : 0;
    });
    const Results results = inputs.call();
    PerOutput<Expected> expected = inputs.expected_under(unavoided);
    for_each_row(lse.shape(), [&](Index b, Index h, Index i) {
      if (sees_a_needle(b, h, i)) return;
      std::fill_n(expected.out.bound.row(b, h, i), p.v.columns(), kInfinity);
      expected.lse.bound(b, h, i, 0) = kInfinity;
    });
    // The gradient of a shared tensor is a sum over heads or batch rows.
    const Results judged{results.out, results.lse, results.dq, results.dk, results.dv};
    if (judge_attention(p, expected, judged).failed()) return false;
  }
  return true;
}

}  // namespace attncheck
