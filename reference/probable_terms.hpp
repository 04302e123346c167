// The terms of attention's four long sums, with their errors. Steps 17 to 19 of docs/error-bound.md.
#pragma once

#include "reference/bounds.hpp"
#include "reference/probable_sums.hpp"

namespace attncheck {

// What all the terms of one query share.
struct QueryErrors {
  bool empty;
  bool resolved;  // its weights have a relative bound; if not, the errors below are left at 0
  double max, top_weight, lse, delta, d_lse;

  double highest_weight;  // that the kernel can have
  double steps;           // float32 operations on each of its running sums
  double merges;          // the relative error of a weight from merging by LSE
  double row_sum;         // the relative error of dividing by the row sum
  double lse_error;
  double of_values, value_floor;  // as in DeclaredSums
  double recomputed;              // the relative error that LSE gives all of the recomputed weights

  double delta_seen;   // the error of rowsum(dO * O) with the kernel's own O
  double delta_noise;  // the size of Delta's other roundings, as one rounding
  double delta_drift;  // the most that the rest adds
  double delta_error;  // the probable bound of all three
  double delta_alone;  // what a null key that is applied last adds to that, at the others
};

// One query and one key.
struct PairErrors {
  double p, p_error;  // the error is from steps 1 to 4
  double dp, dp_error;
  double gain, gain_error;  // the softcap's slope
};

// A block's pairs. Only the gradients need dP.
class BlockErrors {
 public:
  BlockErrors(const Block& block, const Roundings& roundings) : block_(block), r_(roundings) {}

  // For a block with all the keys of its rows.
  void compute(EmptyRows empty_rows);
  QueryErrors query(Index r, const float* kernel_out, ProbableSums& sums) const;
  // For a block with some of the keys, given each of its rows' `query`.
  void recompute(std::span<const QueryErrors> queries);

  PairErrors pair(Index r, Index n, const QueryErrors& query) const {
    const bool capped = block_.problem.softcap.has_value(), backward = block_.problem.has_gradients();
    const double tanh = capped ? f_.tanh[r][n] : 0;
    return {f_.p[r][n],
            query.resolved ? bounds_.weight_error[r][n] : 0,
            backward ? dp_[r][n] : 0,
            backward ? dp_error_[r][n] : 0,
            1 - tanh * tanh,
            capped && query.resolved ? gain_error(tanh, bounds_.tanh_error[r][n]) : 0};
  }

 private:
  void compute_errors();
  void add_delta(QueryErrors& query, Index r, const float* kernel_out, const Grid::Row& rounding,
                 ProbableSums& sums) const;

  const Block& block_;
  const Roundings& r_;
  Forward f_;
  ForwardBounds bounds_;
  Grid d_out_, d_out_magnitude_, dp_, dp_error_;
};

// Step 17: the rounding of a weight up to `highest`, as noise.
inline double weight_noise(const Roundings& r, double highest, bool with_fp8) {
  const double unit = r.precision.fp16_pv ? r.weight_unit : r.unit;
  return rounding_of(highest, unit + (with_fp8 ? r.fp8_unit * (1 + unit) : 0), r.underflow);
}

// Underflow in a narrower type than the input's errs the same way for all small weights, so it is drift.
inline double weight_drift(const Roundings& r, double highest, double top_weight, bool with_fp8) {
  const double lost = r.weight_underflow - r.underflow + (with_fp8 ? r.fp8_underflow * top_weight : 0);
  return highest * (with_fp8 ? std::max(r.fp8_unit, r.weight_unit) : r.weight_unit) < lost
             ? std::min(highest, lost)
             : 0;
}

// Step 17: a term of O.
inline Term out_term(const Roundings& r, const QueryErrors& query, const PairErrors& pair) {
  const double growth = 1 + query.row_sum;
  const double highest = pair.p + pair.p_error;
  const double noise = weight_noise(r, highest, true),
               lost = weight_drift(r, highest, query.highest_weight, true);
  return {.value = pair.p,
          .p = pair.p,
          .p_noise = growth * noise,
          .drift = growth * (pair.p_error + lost + (query.merges + 2 * r.input) * highest +
                             query.of_values * (highest + noise + lost))};
}

// Step 18: a term of dV. The error of LSE differs from one query to the next, so in a sum over queries it is
// noise.
inline Term dv_term(const Roundings& r, const QueryErrors& query, const PairErrors& pair) {
  const double highest = (pair.p + pair.p_error) * (1 + query.recomputed);
  return {.value = pair.p,
          .p = pair.p,
          .p_noise = rounding_of(highest, r.unit, r.underflow) + query.recomputed * pair.p,
          .drift = pair.p_error * (1 + query.recomputed) + (2 * r.input + r.d_out_scaled * r.unit) * highest};
}

enum class Over : uint8_t { kKeys, kQueries };

// Step 19: a term of dQ, which sums dS over the keys, or of dK, which sums it over the queries.
inline Term ds_term(const Roundings& r, double scale, double more_roundings, Over over,
                    const QueryErrors& query, const PairErrors& pair) {
  if (query.empty) return {};
  const double value = scale * pair.gain * pair.p * (pair.dp - query.delta + query.d_lse);
  const double highest = (pair.p + pair.p_error) * (1 + query.recomputed);
  const double rounding = rounding_of(highest, r.unit, r.underflow);
  const double reach =
      std::abs(pair.dp - query.delta) + std::abs(query.d_lse) + pair.dp_error + query.delta_error;
  const double slope = r.scale * pair.gain;
  const double size = r.scale * (pair.gain + pair.gain_error) * (highest + rounding) * reach;
  const double underflow = r.underflow * std::max(1.0, r.scale);

  double p_noise = slope * rounding * reach;
  double drift = slope * (pair.p_error * (1 + query.recomputed) * reach + highest * pair.dp_error +
                          pair.p * query.delta_alone) +
                 r.scale * pair.gain_error * (highest + rounding) * reach +
                 ((more_roundings + r.prescaled) * r.unit + 3 * r.input + 4 * kStep) * size +
                 std::min(2 * doublings(more_roundings) * size, more_roundings * underflow);
  double shared = slope * pair.p * query.delta_error * (1 + query.recomputed);
  if (over == Over::kQueries) {
    p_noise += slope * pair.p * (query.recomputed * reach + query.delta_noise);
    drift += slope * pair.p * query.delta_drift;
    shared = slope * pair.p * query.delta_seen;
  }
  return {value,
          pair.p,
          std::copysign(p_noise, value),
          std::copysign(rounding_of(size, r.unit, underflow), value),
          drift,
          shared};
}

}  // namespace attncheck
