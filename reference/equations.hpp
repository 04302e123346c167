// Attention's equations in float64, for one block of query rows against all the keys that they see.
#pragma once

#include "reference/block.hpp"

namespace attncheck {

struct Forward {
  Grid q;
  Grid scores;  // -inf where hidden
  Grid dot;     // scale * q.k, when the scores differ from it
  Grid tanh;    // tanh(dot / softcap), when there is a softcap
  Column max, lse;
  Grid p, out;
};

struct Backward {
  Grid d_out;
  Grid dp;
  Column delta;
  Grid d_scores;  // only if it is wanted
  Grid ds;        // the gradient of q.k
  Grid dq;
};

// Where the blocks of one head add up their shares of dK and dV, or of those errors: [Sk, D] and [Sk, Dv].
struct KeySums {
  double *dk, *dv;
};

// Two steps of `attend`: the scores, and one row's p = exp(scores - max).
void score(const Block& block, Forward& forward);
void exponentiate_row(Index r, Forward& forward);

void attend(const Block& block, EmptyRows empty_rows, Forward& forward);
inline bool has_gradient(const Block& block, const Backward& backward, Index r) {
  return block.d_lse(r) != 0 || !(backward.d_out.row(r) == 0).all();
}

void differentiate(const Block& block, const Forward& forward, Backward& backward, const KeySums& sums);

}  // namespace attncheck
