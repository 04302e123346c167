// Error bounds for one block of rows. Names and order follow docs/error-bound.md.
#pragma once

#include "reference/declared_dots.hpp"
#include "reference/declared_sums.hpp"

namespace attncheck {

// Beyond this relative error of a row's sum, the analysis no longer holds and the row has only a range.
constexpr double kLargestSumError = 0.5;
// Beyond this error of a maximum or an LSE, the weights that come from it can leave FP16's range.
constexpr double kLargestLogarithmError = 4;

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
  Grid q_magnitude;
  Grid dot_magnitude;   // |Q| |K|'
  Grid rounded_values;  // weight_rounding |V|
  Grid mean_square;     // P V^2

  // Only if the roundings are coarse.
  OperandErrors operands;
  Grid fp8_rounding;     // of the normalised P
  Grid weighted_values;  // P |V|
  Grid erring_values;    // weight_error |V|
  Grid fp8_values;       // fp8_rounding |V|, unless weight_rounding holds that
};

struct BackwardBounds {
  Grid dq;
  Grid d_scores;  // only if it is wanted; before any sum or final rounding

  Grid d_out_magnitude, dp_error;
  // The error that each pair passes on to a gradient, for each unit of |K|, |Q| or |dO|.
  Grid dq_weights, dk_weights, dv_weights;
  Grid sloped_p;  // P times the softcap's slope, when there is a softcap
  Grid mean_key;  // that times K
  Column delta_error, dq_floor;

  Grid ds_size_sums, p_size_sums;  // for each key, over each band of rows
};

// The errors of one head's dK and dV, before their final rounding.
struct KeyErrors {
  KeySums sums;
  Column dk_floor, dv_floor;          // for each key, the null key too: what all its channels have besides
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

// `queries` are the rows, over the whole group of heads, that add to one key's gradient.
void bound_backward(const Block& block, const Roundings& roundings, Summands queries, const Forward& forward,
                    const Backward& backward, const ForwardBounds& forward_bounds, BackwardBounds& bounds,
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

// The relative error of `count` roundings that underflow. With factors between them, each can double a
// number.
inline double doublings(double count) { return (1 << static_cast<int>(count)) - 1; }

}  // namespace attncheck
