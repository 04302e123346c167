// A mistake is another problem, which a kernel solves in place of the one that it was given.
#pragma once

#include "fuzz/case/operand.hpp"
#include "fuzz/case/statement.hpp"
#include "reference/scores.hpp"

namespace attncheck {

struct Mistake {
  Statement what;
  std::function<void(AttentionProblem&)> change;
  bool applies = true;
  // What to say, once, if several of this family fit: they differ in a number that the results do not tell.
  Statement family{};
};

using Mistakes = std::vector<Mistake>;

// [B, H, Sq, Sk]: whether the query sees the key.
Tensor<uint8_t> visibility(const AttentionProblem& problem);

// Drops every condition on visibility but a bias of -inf.
void remove_masks(AttentionProblem& problem);

// Those of hidden keys too, unless the bias hides them.
Scores unmasked_scores(AttentionProblem problem);

// Of query i and key j.
using PairFunction = std::function<double(Index b, Index h, Index i, Index j)>;

// Adds to each score, through the bias.
void add_to_scores(AttentionProblem& problem, const PairFunction& amount);

// Each index along that axis of an input gets what its `source` held. A broadcast axis stays as it is.
void reindex(const Operand& operand, AnyMutableProblem problem, size_t axis,
             const std::function<Index(Index)>& source);

// Changes the finite values of an input, if it is of a floating-point type.
void change_values(const Operand& operand, AttentionProblem& problem,
                   const std::function<float(float)>& change);

}  // namespace attncheck
