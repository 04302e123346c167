#include "reference/bounds.hpp"

namespace attncheck {
namespace {

using Row = Eigen::Array<double, 1, Eigen::Dynamic>;

class BackwardAnalysis {
 public:
  BackwardAnalysis(const Roundings& roundings, const KvHead& head, const KvMagnitudes& magnitudes,
                   const Forward& forward, const Backward& backward, const ForwardBounds& bounds,
                   double queries)
      : r_(roundings),
        head_(head),
        magnitudes_(magnitudes),
        f_(forward),
        g_(backward),
        fb_(bounds),
        queries_(queries) {}

  BackwardBounds run() {
    const Index rows = f_.p.rows();
    const Index keys = f_.keys.size();
    const Grid d_out = g_.d_out.abs();
    dp_magnitude_ = times_transposed(d_out, key_rows(magnitudes_.v, f_.keys));
    dv_weights_ = dq_weights_ = dk_weights_ = Grid::Zero(rows, keys);
    delta_error_ = dq_floor_ = Column::Zero(rows);
    dk_floor_ = dv_floor_ = Row::Zero(keys);
    std::vector<bool> unbounded = fb_.unbounded;
    for (Index r = 0; r < rows; ++r) unbounded[r] = unbounded[r] || !bound_row(r);

    // Step 12. Delta's error is one number for the whole row, so in dQ the keys' signs may cancel it.
    const Grid mean_key = times(f_.p * g_.gain, key_rows(head_.k, f_.keys));
    const Grid dq = (times(dq_weights_, key_rows(magnitudes_.k, f_.keys)) +
                     mean_key.abs().colwise() * (r_.scale * delta_error_))
                        .colwise() +
                    dq_floor_;
    BackwardBounds bounds{with_final_rounding(r_.type, g_.dq, dq),
                          transposed_times(dk_weights_, f_.q.abs()).colwise() + dk_floor_.transpose(),
                          transposed_times(dv_weights_, d_out).colwise() + dv_floor_.transpose()};
    for (Index r = 0; r < rows; ++r) {
      if (!unbounded[r]) continue;
      bounds.dq.row(r).setConstant(kInfinity);
      bounds.dk.setConstant(kInfinity);
      bounds.dv.setConstant(kInfinity);
    }
    return bounds;
  }

 private:
  // Step 9: the error of dP = dO V'.
  Row dp_error(Index r) const {
    const auto terms = static_cast<double>((g_.d_out.row(r) != 0).count());
    Row error = std::expm1((terms + 1) * kStep + 2 * r_.input) * dp_magnitude_.row(r) +
                kFlushLimit * (magnitudes_.v_sum.segment(f_.keys.first, f_.keys.size()).transpose() +
                               (g_.d_out.row(r).abs().sum() + terms));
    if (r_.precision.dp) error += r_.unit * (g_.dp.row(r).abs() + error) + r_.underflow;
    return error;
  }

  // Step 10: the error of Delta, whether it is rowsum(dO * O) or rowsum(P * dP). A weight errs alike in all
  // channels of O, so its error meets dP = dO.v rather than |dO|.|v|.
  double delta_error(Index r, const Row& centred, const Row& highest, const Row& dp_error) const {
    const auto rounding = fb_.weight_rounding.row(r);
    const auto d_out = g_.d_out.row(r).abs();
    const double rounded_sum = rounding.sum();
    const double from_weights = (fb_.weight_error.row(r) * centred).sum() / (1 - fb_.sum_error[r]);
    const double from_rounding =
        std::max((rounding * g_.dp.row(r).abs()).sum(),
                 ((rounding * centred).sum() + rounded_sum * from_weights) / (1 - rounded_sum));
    const double from_channels = (d_out * fb_.channel_error.row(r)).sum();
    const double from_sum = compound(static_cast<double>(d_out.size()) + 1, kStep) *
                            (d_out * (f_.out.row(r).abs() + fb_.out.row(r))).sum();
    return from_weights + from_rounding + from_channels + from_sum + (highest * dp_error).sum() +
           kFlushLimit * (static_cast<double>(d_out.size()) + f_.out.row(r).abs().sum());
  }

  // Steps 8 to 11 for one row. Returns false if an overflow leaves the row with no bound.
  bool bound_row(Index r) {
    if (!fb_.out.row(r).allFinite()) return false;
    const auto p = f_.p.row(r);
    const auto gain = g_.gain.row(r);
    const bool empty = f_.visible[r] == 0;

    // Step 8: P is computed again, from the kernel's own LSE, and rounded.
    const double lse_error =
        empty ? kStep
              : std::expm1(fb_.lse(r, 0) + kStep * (std::abs(f_.lse[r]) + 3 * (f_.lse[r] - f_.max[r])));
    const Row recomputed = (p + fb_.weight_error.row(r)) * (1 + lse_error);
    const Row highest = recomputed + (r_.operand * recomputed).max(recomputed.min(r_.underflow));
    const Row p_error = highest - p;
    dv_weights_.row(r) = p_error + r_.product(queries_, r_.by_rank) * highest;
    dv_floor_ += kFlushLimit * highest;
    if (empty) return true;

    // Step 11: dS = P (dP - Delta), leaving out P times Delta's error, which is shared by the row.
    const Row centred = (g_.dp.row(r) - g_.delta[r]).abs();
    const Row dp = dp_error(r);
    const double delta = delta_error(r, centred, highest, dp);
    Row error = p_error * (centred + dp + delta) + p * dp;
    Row size = p * (centred + delta) + error;
    if (fb_.tanh_error.size() > 0) {
      const auto tanh_error = fb_.tanh_error.row(r);
      const Row gain_error = (tanh_error * (2 * f_.tanh.row(r).abs() + tanh_error) + kStep).min(1.0);
      error = error * gain + size * gain_error;
      size *= gain + gain_error;
    }

    // dS is scaled and rounded, in either order. Rounded scores have rounded gradients at each step too.
    const double steps = r_.precision.scores ? (fb_.tanh_error.size() > 0 ? 5 : 2) : 0;
    const double either_scale = std::max(1.0, r_.scale);
    const double largest = largest_finite(r_.type);
    if (either_scale * size.maxCoeff() > largest) return false;
    if (r_.precision.dp && dp_magnitude_.row(r).maxCoeff() > largest) return false;
    const Row rounding = std::expm1(r_.operand + steps * r_.unit + 4 * kStep) * r_.scale * size +
                         (r_.scale * size).min(r_.underflow * either_scale * (1 + steps));
    const Row ds_error = r_.scale * error + rounding;
    const Row ds_size = r_.scale * size + rounding;

    delta_error_[r] = delta;
    dq_weights_.row(r) = ds_error + r_.product(f_.visible[r], r_.prescaled) * ds_size;
    dk_weights_.row(r) =
        ds_error + r_.product(queries_, r_.prescaled + r_.by_rank) * ds_size + r_.scale * delta * p * gain;
    // The other operand, Q or K, may be flushed, or underflow when it is scaled.
    const double operand_floor = kFlushLimit * either_scale + r_.prescaled * r_.underflow;
    dq_floor_[r] = operand_floor * size.sum() + either_scale * r_.product_floor(f_.visible[r], r_.prescaled);
    dk_floor_ += operand_floor * size;
    return true;
  }

  const Roundings& r_;
  const KvHead& head_;
  const KvMagnitudes& magnitudes_;
  const Forward& f_;
  const Backward& g_;
  const ForwardBounds& fb_;
  const double queries_;

  Grid dp_magnitude_;  // |dO| |V|'
  // The error that each pair passes on to a gradient, for each unit of |dO|, |K| or |Q|.
  Grid dv_weights_, dq_weights_, dk_weights_;
  Column delta_error_, dq_floor_;
  Row dk_floor_, dv_floor_;
};

}  // namespace

BackwardBounds bound_backward(const Roundings& roundings, const KvHead& head, const KvMagnitudes& magnitudes,
                              const Forward& forward, const Backward& backward, const ForwardBounds& bounds,
                              double queries) {
  return BackwardAnalysis(roundings, head, magnitudes, forward, backward, bounds, queries).run();
}

}  // namespace attncheck
