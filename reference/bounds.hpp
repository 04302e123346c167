// Error bounds for one block of rows. Names and order follow docs/error-bound.md.
#pragma once

#include "reference/equations.hpp"
#include "reference/roundings.hpp"

namespace attncheck {

// Beyond this relative error of a row's sum, the analysis no longer holds and the row has only a range.
constexpr double kLargestSumError = 0.5;

// Like Forward and Backward, these hold their intermediate grids too, so that the next block reuses them.
struct ForwardBounds {
  Grid out;
  Column lse;

  // 0, except in a row whose weights have no relative bound: there, the most that a recomputed weight can be,
  // or infinity if it can be NaN. That row's `out` and `lse` only show whether a step can overflow.
  Column weight_ceiling;

  // What the backward bounds build on.
  Grid tanh_error;
  Grid weight_error;     // of P before it is normalised and rounded
  Grid weight_rounding;  // of the normalised P
  Column sum_error;      // the row sums of weight_error
  Column rounded_sum;    // the row sums of weight_rounding
  Column lse_rounding;   // the part of `lse` that comes from summing rounded weights
  Grid channel_error;    // the part of `out` that does not come from the weights

  // Root mean squares, under P, of the relative errors of the weights and of their rounding.
  Column weight_spread, rounding_spread;
  Column dot_error;  // the largest error of a score before its bias is added
  Grid q_magnitude, rounded_values, mean_square;
  Grid squared_error;  // one row: weight_error^2 / P
};

struct BackwardBounds {
  Grid dq;

  Grid d_out_magnitude, dq_weights, mean_key;
  Grid size;    // one row: of dS
  Grid floors;  // two rows: the sizes of dS and of P, added up over the block
  Column delta_error, dq_floor;
};

// The errors of one head's dK and dV, before their final rounding.
struct KeyErrors {
  KeySums sums;
  Column dk_floor, dv_floor;          // for each key: what all its channels have besides
  Eigen::ArrayX<bool> unresolved;     // for each key: a row with a weight ceiling adds to it
  bool dk_may_be_nan, dv_may_be_nan;  // at any key, since a zero weight does not stop NaN
};

void bound_forward(const Block& block, const Roundings& roundings, const Forward& forward,
                   ForwardBounds& bounds);

// Steps 1 to 4 alone, which give weight_error and tanh_error.
void bound_unrounded_weights(const Block& block, const Roundings& roundings, const Forward& forward,
                             ForwardBounds& bounds);

// Step 9: turns row r of `error` from |dO| |V|' into the error of dP = dO V'.
void bound_dp(const Block& block, const Roundings& roundings, Index r, const Grid& d_out_magnitude,
              const Grid& dp, Grid& error);

// `queries` are the rows, over the whole group of heads, that add to one key's gradient. The grids
// of `forward_bounds` are used up.
void bound_backward(const Block& block, const Roundings& roundings, Summands queries, const Forward& forward,
                    const Backward& backward, ForwardBounds& forward_bounds, BackwardBounds& bounds,
                    KeyErrors& key_errors);

// `error` plus what rounding the computed value to `type` adds.
inline double with_final_rounding(DType type, double exact, double error) {
  return error + rounding_error(type, std::abs(exact) + error);
}

// The error of the softcap's slope, 1 - tanh^2.
inline double gain_error(double tanh, double tanh_error) {
  return std::min(tanh_error * (2 * std::abs(tanh) + tanh_error) + kStep, 1.0);
}

// The most that rounding changes a number up to `size`.
inline double rounding_of(double size, double relative, double underflow) {
  return std::max(relative * size, std::min(size, underflow));
}

}  // namespace attncheck
