// The scores of a whole problem, with their parts. It is for small problems, as in a diagnosis.
#pragma once

#include "reference/problem.hpp"

namespace attncheck {

// Each is [B, H, Sq, Sk]. Where a key is hidden, `whole` is -inf and the parts are 0.
struct Scores {
  Tensor<double> dot;   // scale * q.k
  Tensor<double> tanh;  // of the softcap, or 0 without one
  Tensor<double> whole;
  Tensor<double> lse;  // [B, H, Sq, 1]: the log of the softmax's whole denominator
};

Scores scores_of(const AttentionProblem& problem);

}  // namespace attncheck
