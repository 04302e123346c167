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
  // One of those that any feature invites, if this is the same mistake in better words.
  StatementId replaces{};
};

using Mistakes = std::vector<Mistake>;

// One for each whole number of a range, which may differ from row to row. It is the statement's parameter.
struct CountedMistake {
  StatementId id;
  Index first, end;
  void (*change)(AttentionProblem&, Index count);
};

// What a backward pass takes to recompute one weight and its slope.
struct Recomputed {
  double lse, tanh;
};

// After a right forward pass, so that no other problem stands for it.
struct BackwardMistake {
  StatementId id;
  void (*change)(const AttentionProblem&, Index h, Recomputed&);
};

// Over the keys that a query of head h sees.
struct RowScores {
  Index h = 0;
  double top = -kInfinity;
  double top_dot = 0;  // the largest magnitude of scale * q.k
};

// An overflow or underflow, which is told by the rows that it strikes.
struct RangeMistake {
  StatementId id;
  bool (*exposes)(const AttentionProblem&, const RowScores&);
  void (*defuse)(AttentionProblem&);  // takes the exposure away
  bool may_give_zeros;                // and not only NaN or infinity
};

// A feature's lines in the algorithms of fuzz/probe/attention_algorithms.cpp, and the numbers that they name.
// What joins the row sum has two forms: it starts the sum, or is added in the end.
enum class Juncture : uint8_t { kScore, kStart, kRowSum, kDelta, kScoreGradient, kOwnGradient };

struct PairNumber {
  const char* name;
  double (*at)(const AttentionProblem&, const Shape& pair);
};

struct FeatureArithmetic {
  std::vector<PairNumber> inputs;
  std::vector<std::pair<Juncture, const char*>> lines;
};

// Changes each value of Q, and of the tensors that add to the scores.
void change_scores(AttentionProblem& problem, float (*change)(float));
// Makes every score 0, unless it is infinite.
void level_scores(AttentionProblem& problem);

// [B, H, Sq, Sk]: whether the query sees the key.
Tensor<uint8_t> visibility(const AttentionProblem& problem);

// Drops every condition on visibility but a bias of -inf.
void remove_masks(AttentionProblem& problem);

// Keeps the scores that depend on a query's position as they are, if the sequences' lengths are dropped next.
void pin_positions(AttentionProblem& problem);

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
