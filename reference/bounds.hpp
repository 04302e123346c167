// Error bounds for one block of rows. Names and order follow docs/error-bound.md.
#pragma once

#include "reference/equations.hpp"
#include "reference/roundings.hpp"

namespace attncheck {

// What the bounds need of one KV head.
struct KvMagnitudes {
  explicit KvMagnitudes(const KvHead& head)
      : k(head.k.abs()),
        v(head.v.abs()),
        v_squared(head.v.square()),
        k_sum(k.rowwise().sum()),
        v_sum(v.rowwise().sum()) {}

  Grid k, v, v_squared;
  Column k_sum, v_sum;
};

struct ForwardBounds {
  Grid out, lse;

  // What the backward bounds build on. All are zero in a row that has no bound.
  std::vector<bool> unbounded;
  Grid tanh_error;
  Grid weight_error;     // of P before it is normalised and rounded
  Column sum_error;      // the row sums of that
  Column lse_rounding;   // the part of `lse` that comes from summing rounded weights
  Grid weight_rounding;  // of the normalised P
  Grid channel_error;    // the part of `out` that does not come from the weights
};

// dk and dv are this block's share, before the sums over blocks are rounded.
struct BackwardBounds {
  Grid dq, dk, dv;
};

ForwardBounds bound_forward(const AttentionProblem& problem, const Roundings& roundings,
                            const KvMagnitudes& head, const RowBlock& block, const Forward& forward);

// `queries` is the number of rows, over the whole group of heads, that add to one key's gradient.
BackwardBounds bound_backward(const Roundings& roundings, const KvHead& head, const KvMagnitudes& magnitudes,
                              const Forward& forward, const Backward& backward, const ForwardBounds& bounds,
                              double queries);

// `error` plus what rounding the computed value to `type` adds.
inline Grid with_final_rounding(DType type, const Grid& exact, const Grid& error) {
  return error + (exact.abs() + error).unaryExpr([type](double magnitude) {
    return rounding_error(type, magnitude);
  });
}

}  // namespace attncheck
