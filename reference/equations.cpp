#include "reference/equations.hpp"

#include <cmath>

#include "reference/bad_input.hpp"

namespace attncheck {
namespace {

// A weight below exp(-300) cannot reach any float32 result. Dropping it keeps slow subnormals out of the
// products.
constexpr double kNegligibleScore = -300;

auto row_of(const Tensor<float>& tensor, Index b, Index h, Index i) {
  return Eigen::Map<const Eigen::Array<float, 1, Eigen::Dynamic>>(tensor.row(b, h, i), tensor.columns());
}

Grid load_rows(const Tensor<float>& tensor, const RowBlock& block) {
  Grid grid(std::ssize(block.rows), tensor.columns());
  for (Index r = 0; r < grid.rows(); ++r)
    grid.row(r) = row_of(tensor, block.b, block.h, block.rows[r]).cast<double>();
  return grid;
}

// Fills `visible` with a row of Sk flags for each query, and returns the range that holds all visible keys.
KeyRange find_visible(const AttentionProblem& problem, const KvHead& head, const RowBlock& block,
                      Tensor<uint8_t>& visible) {
  KeyRange all{problem.k.rows(), 0};
  for (Index r = 0; r < visible.rows(); ++r) {
    const std::span flags(visible.row(0, 0, r), static_cast<size_t>(visible.columns()));
    const KeyRange own = visible_keys(problem, block.b, block.h, block.rows[r], flags);
    if (own.size() > 0) all = {std::min(all.first, own.first), std::max(all.end, own.end)};
    for (const Index key : head.non_finite_keys) {
      if (flags[key] != 0) throw BadInput("k and v must be finite at every key that a query sees");
    }
  }
  // One hidden key stands in for none, so that no grid is empty.
  return all.size() > 0 ? all : KeyRange{0, 1};
}

}  // namespace

KvHead::KvHead(const AttentionProblem& problem, Index b, Index kv_head)
    : k(problem.k.rows(), problem.k.columns()), v(problem.v.rows(), problem.v.columns()) {
  for (Index n = 0; n < k.rows(); ++n) {
    k.row(n) = row_of(problem.k, b, kv_head, n).cast<double>();
    v.row(n) = row_of(problem.v, b, kv_head, n).cast<double>();
    if (std::isfinite(k.row(n).sum() + v.row(n).sum())) continue;
    k.row(n).setZero();
    v.row(n).setZero();
    non_finite_keys.push_back(n);
  }
}

Forward attend(const AttentionProblem& problem, EmptyRows empty_rows, const KvHead& head,
               const RowBlock& block) {
  const Index rows = std::ssize(block.rows);
  Forward f;
  Tensor<uint8_t> visible({1, 1, rows, problem.k.rows()});
  f.keys = find_visible(problem, head, block, visible);
  if (empty_rows == EmptyRows::kMean) f.keys = {0, problem.k.rows()};
  const Index keys = f.keys.size();

  f.q = load_rows(problem.q, block);
  f.dot = times_transposed(f.q, key_rows(head.k, f.keys));
  f.dot *= problem.scale;
  if (problem.softcap) {
    f.tanh = (f.dot / *problem.softcap).tanh();
    f.scores = *problem.softcap * f.tanh;
  } else {
    f.scores = f.dot;
  }

  f.visible = f.max = f.lse = Column::Zero(rows);
  f.p.resize(rows, keys);
  for (Index r = 0; r < rows; ++r) {
    const Index i = block.rows[r];
    auto scores = f.scores.row(r);
    auto p = f.p.row(r);
    if (!problem.bias.empty())
      scores += row_of(problem.bias, block.b, block.h, i).segment(f.keys.first, keys).cast<double>();
    if (!problem.alibi_slopes.empty()) {
      const double slope = problem.alibi_slopes[block.h];
      for (Index n = 0; n < keys; ++n) {
        scores[n] -= slope * static_cast<double>(std::abs(query_position(problem, i) -
                                                          key_position(problem, f.keys.first + n)));
      }
    }
    const uint8_t* seen = visible.row(0, 0, r) + f.keys.first;
    for (Index n = 0; n < keys; ++n) scores[n] = seen[n] != 0 ? scores[n] : -kInfinity;
    f.visible[r] = static_cast<double>(std::count(seen, seen + keys, 1));
    if (f.visible[r] == 0) {
      p.setConstant(empty_rows == EmptyRows::kMean ? 1.0 / static_cast<double>(keys) : 0.0);
      f.lse[r] = -kInfinity;
      continue;
    }

    // The softmax.
    const double max = f.max[r] = scores.maxCoeff();
    p = (scores - max).max(kNegligibleScore).exp();
    for (Index n = 0; n < keys; ++n) p[n] = scores[n] - max > kNegligibleScore ? p[n] : 0.0;
    const double sum = p.sum();
    p /= sum;
    f.lse[r] = max + std::log(sum);
  }
  f.out = times(f.p, key_rows(head.v, f.keys));
  return f;
}

Backward differentiate(const AttentionProblem& problem, const KvHead& head, const RowBlock& block,
                       const Forward& f) {
  Backward g;
  g.d_out = load_rows(problem.d_out, block);
  g.dp = times_transposed(g.d_out, key_rows(head.v, f.keys));
  g.delta = (f.p * g.dp).rowwise().sum();

  // An empty row's weights do not depend on its scores, whatever the convention makes them.
  g.gain = f.visible.min(1.0).replicate(1, f.keys.size());
  if (problem.softcap) g.gain *= 1 - f.tanh.square();
  const Grid ds = f.p * (g.dp.colwise() - g.delta) * g.gain * problem.scale;

  g.dq = times(ds, key_rows(head.k, f.keys));
  g.dk = transposed_times(ds, f.q);
  g.dv = transposed_times(f.p, g.d_out);
  return g;
}

}  // namespace attncheck
