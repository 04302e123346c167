#include "reference/equations.hpp"

namespace attncheck {
namespace {

// A weight below exp(-300) cannot reach any float32 result. Dropping it keeps slow subnormals out of the
// products.
constexpr double kNegligibleScore = -300;

// Leaves q.k in the scores.
void multiply_scores(const Block& block, Forward& f) {
  const Index rows = block.row_count();
  const Index keys = block.key_count();
  f.p.reshape(rows, keys);
  if (block.problem.changes_dots()) f.dot.reshape(rows, keys);
  if (block.problem.softcap) f.tanh.reshape(rows, keys);
  f.max.setZero(rows);
  f.lse.setConstant(rows, -kInfinity);

  load(f.q, block.q());
  multiply_transposed(f.scores, f.q, block.k());
}

// Turns row r of the scores from q.k into  softcap(scale * q.k) + bias - slope * distance,  or -inf.
void score_row(const Block& block, Index r, Forward& f) {
  const AttentionProblem& problem = block.problem;
  const Index keys = block.key_count();
  const Index i = block.rows[r];
  double* const scores = f.scores[r];
  f.scores.row(r) *= problem.scale;
  if (problem.changes_dots()) f.dot.row(r) = f.scores.row(r);
  if (problem.softcap) {
    const double cap = *problem.softcap;
    f.tanh.row(r) = (f.scores.row(r) / cap).tanh();
    f.scores.row(r) = cap * f.tanh.row(r);
  }
  if (!problem.bias.empty()) {
    const float* const bias = problem.bias.row(block.b, block.heads[r], i);
    block.for_each_key([=](Index n, Index key) { scores[n] += bias[key]; });
  }
  if (!problem.alibi_slopes.empty()) {
    const double slope = problem.alibi_slopes[block.heads[r]];
    f.scores.row(r) -=
        slope * (block.key_positions - static_cast<double>(query_position(problem, block.b, i))).abs();
  }
  // A sink is neither scaled nor capped.
  if (block.null_score) scores[keys - 1] = f.dot[r][keys - 1] = *block.null_score;
  if (block.visible[r] == static_cast<double>(keys)) return;
  const uint8_t* const seen = block.seen(r);
  block.for_each_key([=](Index n, Index key) { scores[n] = seen[key] != 0 ? scores[n] : -kInfinity; });
}

// Returns the sum.
double exponentiate(Index r, Forward& f) {
  static const double negligible = 2 * std::exp(kNegligibleScore);
  double sum = 0;
  for_each_stretch(f.p.columns(), [&](Stretch part) {
    auto p = f.p.row(r, part);
    p = (f.scores.row(r, part) - f.max[r]).max(kNegligibleScore).exp();
    p = (p > negligible).select(p, 0.0);
    sum += p.sum();
  });
  return sum;
}

// p = exp(scores - max) / sum(exp(scores - max))
void softmax_row(Index r, Forward& f) {
  f.max[r] = f.scores.row(r).maxCoeff();
  const double sum = exponentiate(r, f);
  f.p.row(r) *= 1 / sum;
  f.lse[r] = f.max[r] + std::log(sum);
}

}  // namespace

void exponentiate_row(Index r, Forward& f) { exponentiate(r, f); }

void score(const Block& block, Forward& f) {
  multiply_scores(block, f);
  block.for_each_row([&](Index r) { score_row(block, r, f); });
}

void attend(const Block& block, EmptyRows empty_rows, Forward& f) {
  const Index keys = block.key_count();
  multiply_scores(block, f);
  block.for_each_row([&](Index r) {
    score_row(block, r, f);
    if (block.visible[r] > 0) {
      softmax_row(r, f);
    } else {
      f.p.row(r).setConstant(empty_rows == EmptyRows::kMean ? 1.0 / static_cast<double>(keys) : 0.0);
    }
  });
  multiply(f.out, f.p, block.v());
}

void differentiate(const Block& block, const Forward& f, Backward& g, const KeySums& sums) {
  g.delta.resize(block.row_count());
  g.ds.reshape(block.row_count(), block.key_count());
  const bool keeps_d_scores = block.problem.wants_score_gradients();
  if (keeps_d_scores) g.d_scores.reshape(block.row_count(), block.key_count());

  load(g.d_out, block.d_out());
  multiply_transposed(g.dp, g.d_out, block.v());
  block.for_each_row([&](Index r) {
    // An empty row's weights do not depend on its scores, whatever the convention makes them.
    const double has_scores = block.visible[r] > 0 ? 1 : 0;
    g.delta[r] = (f.p.row(r) * g.dp.row(r)).sum();
    const auto d_scores = f.p.row(r) * (g.dp.row(r) - (g.delta[r] - block.d_lse(r)));
    if (keeps_d_scores) g.d_scores.row(r) = d_scores * has_scores;
    g.ds.row(r) = d_scores * (has_scores * block.problem.scale);
    if (block.problem.softcap) g.ds.row(r) *= 1 - f.tanh.row(r).square();
  });
  multiply(g.dq, g.ds, block.k());
  add_transposed_product(sums.dk, block.real_keys(), g.ds, block.q());
  add_transposed_product(sums.dv, block.real_keys(), f.p, block.d_out());
}

}  // namespace attncheck
