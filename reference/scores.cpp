#include "reference/scores.hpp"

#include <numeric>

#include "reference/equations.hpp"
#include "reference/head_scores.hpp"

namespace attncheck {
namespace {

Scores scores_from(const AttentionProblem& problem, Index first_b, Index first_h, Index batch, Index heads) {
  const Shape shape{batch, heads, problem.q.rows(), problem.k.rows()};
  Scores scores{Tensor<double>(shape), Tensor<double>(shape), Tensor<double>(shape, -kInfinity),
                Tensor<double>({batch, heads, problem.q.rows(), 1})};
  std::vector<Index> rows(static_cast<size_t>(problem.q.rows()));
  std::iota(rows.begin(), rows.end(), 0);
  const Model model;
  KvHead head;
  Block block(problem, model, head);
  Forward f;
  for_each_row({batch, heads, 1, 1}, [&](Index b, Index h, Index /*i*/) {
    head.load(problem, first_b + b, (first_h + h) / problem.group(), model.precision);
    block.select(first_b + b, first_h + h, rows);
    attend(block, model.empty_rows, f);
    for (const Index i : rows) {
      scores.lse(b, h, i, 0) = f.lse[i];
      for (Index n = 0; n < std::ssize(block.real_keys()); ++n) {
        if (f.scores[i][n] == -kInfinity) continue;
        scores.whole(b, h, i, block.keys[n]) = f.scores[i][n];
        scores.dot(b, h, i, block.keys[n]) = (problem.changes_dots() ? f.dot : f.scores)[i][n];
        if (problem.softcap) scores.tanh(b, h, i, block.keys[n]) = f.tanh[i][n];
      }
    }
  });
  return scores;
}

}  // namespace

Scores scores_of(const AttentionProblem& problem) {
  return scores_from(problem, 0, 0, problem.q.batch(), problem.q.heads());
}

Scores scores_of_head(const AttentionProblem& problem, Index b, Index h) {
  return scores_from(problem, b, h, 1, 1);
}

}  // namespace attncheck
