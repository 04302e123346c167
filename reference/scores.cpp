#include "reference/scores.hpp"

#include <numeric>

#include "reference/equations.hpp"

namespace attncheck {

Scores scores_of(const AttentionProblem& problem) {
  const Shape shape{problem.q.batch(), problem.q.heads(), problem.q.rows(), problem.k.rows()};
  Scores scores{Tensor<double>(shape), Tensor<double>(shape), Tensor<double>(shape, -kInfinity),
                Tensor<double>(problem.lse_shape())};
  std::vector<Index> rows(static_cast<size_t>(problem.q.rows()));
  std::iota(rows.begin(), rows.end(), 0);
  const Model model;
  KvHead head;
  Block block(problem, model, head);
  Forward f;
  for_each_row({shape[0], shape[1], 1, 1}, [&](Index b, Index h, Index /*i*/) {
    head.load(problem, b, h / problem.group(), model.precision);
    block.select(b, h, rows);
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

}  // namespace attncheck
