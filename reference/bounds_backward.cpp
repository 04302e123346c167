#include <atomic>

#include "reference/bounds.hpp"

namespace attncheck {
namespace {

// What the analysis holds of the row that a thread has at hand.
struct BackwardRow {
  Grid::Row p_error;  // of the P that is computed again
  // Of the stretch at hand.
  Grid::Row ds_error;  // without P times Delta's error, which the row shares
  Grid::Row ds_size;   // the most that |dS| can be
};

// Rows in other threads may do the same.
void raise_flag(bool& flag) { std::atomic_ref(flag).store(true, std::memory_order_relaxed); }

// Each band of rows has a copy.
class BackwardAnalysis {
 public:
  BackwardAnalysis(const Block& block, const Roundings& roundings, Summands queries, const Forward& forward,
                   const Backward& backward, const ForwardBounds& forward_bounds, BackwardBounds& bounds)
      : block_(block),
        r_(roundings),
        f_(forward),
        g_(backward),
        fb_(forward_bounds),
        b_(bounds),
        keys_(block.key_count()),
        capped_(block.problem.softcap.has_value()),
        bounds_d_scores_(block.problem.wants_score_gradients()),
        dk_sum_(r_.product(SumOf::kGradient, queries, r_.prescaled + r_.by_rank)),
        dv_sum_(r_.product(SumOf::kGradient, queries, r_.by_rank + r_.d_out_scaled)) {}

  void run(KeyErrors& key_errors) {
    const Index rows = block_.row_count();
    for (Grid* grid : {&b_.dq_weights, &b_.dk_weights, &b_.dv_weights}) grid->reshape(rows, keys_);
    if (bounds_d_scores_) b_.d_scores.reshape(rows, keys_);
    if (capped_) b_.sloped_p.reshape(rows, keys_);
    for (Grid* sums : {&b_.ds_size_sums, &b_.p_size_sums})
      sums->reshape(ceil_div(rows, block_.band_rows()), keys_);
    b_.delta_error.setZero(rows);
    b_.dq_floor.setZero(rows);
    load(b_.d_out_magnitude, block_.d_out().abs());
    multiply_transposed(b_.dp_error, b_.d_out_magnitude, block_.v().abs());
    in_pieces(rows, block_.band_rows(), [&](Index band, Index first, Index end) {
      BackwardAnalysis(*this).bound_band(band, first, end, key_errors);
    });
    bound_dq();

    // Step 12 for the keys.
    if (!key_errors.dk_may_be_nan) {
      add_transposed_product(key_errors.sums.dk, block_.real_keys(), b_.dk_weights, block_.q().abs());
      add_to_floors(key_errors.dk_floor, r_.operand_floor(), b_.ds_size_sums);
    }
    if (!key_errors.dv_may_be_nan) {
      add_transposed_product(key_errors.sums.dv, block_.real_keys(), b_.dv_weights, block_.d_out().abs());
      add_to_floors(key_errors.dv_floor, kFlushLimit, b_.p_size_sums);
    }
  }

 private:
  void bound_band(Index band, Index first, Index end, KeyErrors& key_errors) {
    thread_local BackwardRow row;
    row_ = &row;
    band_ = band;
    for (Grid::Row* values : {&row.p_error, &row.ds_error, &row.ds_size}) values->resize(keys_);
    b_.ds_size_sums.row(band) = b_.p_size_sums.row(band).setZero();
    for (Index r = first; r < end; ++r) bound_row(r, key_errors);
  }

  void add_to_floors(Column& floors, double factor, Grid& by_band) const {
    in_stretches(keys_, by_band.rows(), [&](Index first, Index end) {
      auto sums = Grid::Row::Map(by_band[0] + first, end - first);
      for (Index band = 1; band < by_band.rows(); ++band)
        sums += by_band.row(band).segment(first, end - first);
      for (Index n = first; n < end; ++n) floors[block_.keys[n]] += factor * by_band[0][n];
    });
  }

  double either_scale() const { return std::max(1.0, r_.scale); }

  // The weights that come from so coarse an LSE can overflow.
  bool lse_is_lost(Index r) const {
    return r_.precision.lse && fb_.weight_ceiling[r] == 0 && !(fb_.lse[r] < kLargestLogarithmError);
  }

  // Steps 8 to 11 for one row. An overflow takes the bounds of only those results that it can reach.
  void bound_row(Index r, KeyErrors& key_errors) {
    if (fb_.weight_ceiling[r] == kInfinity || lse_is_lost(r)) {
      raise_flag(key_errors.dv_may_be_nan);
      return give_up_ds(r, key_errors);
    }
    if (fb_.weight_ceiling[r] > 0 && has_gradient(block_, g_, r)) {
      for (Index n = 0; n < keys_; ++n) {
        if (f_.scores[r][n] > -kInfinity) raise_flag(key_errors.unresolved[block_.keys[n]]);
      }
    }
    bound_dp(block_, r_, r, b_.d_out_magnitude, g_.dp, b_.dp_error);
    const double delta = delta_error(r, recompute_weights(r));
    if (overflows(r, delta)) {
      give_up_ds(r, key_errors);
    } else if (block_.visible[r] == 0) {
      b_.dq_weights.row(r) = b_.dk_weights.row(r).setZero();
      if (bounds_d_scores_) b_.d_scores.row(r).setZero();
    } else {
      return bound_ds(r, delta);
    }
    weigh_dv(r, {0, keys_});
  }

  auto ds_errors(Stretch part) { return Grid::Row::MapAligned(row_->ds_error.data(), part.count); }
  auto ds_sizes(Stretch part) { return Grid::Row::MapAligned(row_->ds_size.data(), part.count); }

  // What step 11 needs to know of a row.
  struct DsErrors {
    double delta_error;
    double of_keys_alone;     // for each unit of a real key's weight, if there is a null key
    double largest_v_sum;     // under `do-scaled`
    double rounding, dq_sum;  // relative
  };

  void bound_ds(Index r, double delta_error) {
    const Summands terms = block_.terms(r);
    const DsErrors row{delta_error,
                       block_.null_score ? Roundings::delta_of_keys_alone(g_.delta[r], delta_error,
                                                                          f_.p.row(r).head(keys_ - 1).sum())
                                         : 0,
                       r_.precision.do_scaled ? block_.v_sums.maxCoeff() : 0,
                       std::expm1(r_.operand + r_.ds_roundings(capped_) * r_.unit + 4 * kStep),
                       r_.product(SumOf::kGradient, terms, r_.prescaled)};
    const bool takes_maximum = r_.precision.max && r_.precision.scores;
    double row_size = 0;
    const auto bound_stretch = [&](Stretch part) {
      ds_error(r, part, row);
      if (takes_maximum) through_maximum(r, delta_error);
      if (bounds_d_scores_) bound_d_scores(r, part, delta_error);
      if (capped_) slope_ds(r, part);
      row_size += round_ds(r, part, row);
      if (note_overflowing_ds(part)) row_size = kInfinity;
      weigh_dv(r, part);
    };
    takes_maximum ? bound_stretch({0, keys_}) : for_each_stretch(keys_, bound_stretch);
    b_.delta_error[r] = delta_error;
    b_.dq_floor[r] = r_.operand_floor() * row_size +
                     either_scale() * r_.product_floor(SumOf::kGradient, terms, r_.prescaled);
  }

  void weigh_dv(Index r, Stretch part) {
    const double dv_sum = dv_sum_;
    const double *const p = f_.p[r] + part.first, *const p_error = row_->p_error.data() + part.first;
    double *const weights = b_.dv_weights[r] + part.first, *const key_sizes =
                                                               b_.p_size_sums[band_] + part.first;
#pragma omp simd
    for (Index n = 0; n < part.count; ++n) {
      key_sizes[n] += p[n] + p_error[n];
      weights[n] = p_error[n] + dv_sum * (p[n] + p_error[n]);
    }
  }

  // Whether O, Delta or dP can overflow. Autograd multiplies a hidden key's dP by zero, so every key counts.
  bool overflows(Index r, double delta_error) const {
    if (!(std::abs(g_.delta[r]) + delta_error <= largest_finite(DType::kFp32))) return true;
    const double largest = largest_finite(r_.type);
    if (r_.precision.dp && b_.d_out_magnitude.row(r).matrix().norm() * block_.head.longest_v > largest)
      return true;
    return r_.precision.delta && block_.visible[r] > 0 && delta_magnitude(r) > largest;
  }

  // The row's dS can be NaN, even at the keys that it does not see.
  void give_up_ds(Index r, KeyErrors& key_errors) {
    b_.dq_floor[r] = kInfinity;
    b_.dq_weights.row(r).setZero();
    raise_flag(key_errors.dk_may_be_nan);
    if (bounds_d_scores_) b_.d_scores.row(r).setConstant(kInfinity);
  }

  // One dS that overflows reaches its own query and its own key. Returns whether there is one.
  bool note_overflowing_ds(Stretch part) {
    const double largest_size = largest_finite(r_.type) / either_scale();
    if (ds_sizes(part).maxCoeff() <= largest_size) return false;
    for (Index n = 0; n < part.count; ++n) {
      if (row_->ds_size[n] > largest_size) b_.ds_size_sums[band_][part.first + n] = kInfinity;
    }
    return true;
  }

  // Sums over a row's keys, for step 10.
  struct Sums {
    double weights_centred, rounding_plain, rounding_centred, dp_errors;
  };

  // Step 8: P is computed again, from the kernel's own LSE, and rounded.
  Sums recompute_weights(Index r) {
    const double lse_error =
        block_.visible[r] == 0 || fb_.weight_ceiling[r] > 0
            ? kStep
            : std::expm1(fb_.lse[r] + kStep * (std::abs(f_.lse[r]) + 3 * (f_.lse[r] - f_.max[r])));
    const double operand = r_.operand, underflow = r_.underflow, delta = g_.delta[r];
    const double *const p = f_.p[r], *const dp = g_.dp[r], *const dp_error = b_.dp_error[r];
    const double *const error = fb_.weight_error[r], *const rounding = fb_.weight_rounding[r];
    double* const p_error = row_->p_error.data();
    double weights_centred = 0, rounding_plain = 0, rounding_centred = 0, dp_errors = 0;
#pragma omp simd reduction(+ : weights_centred, rounding_plain, rounding_centred, dp_errors)
    for (Index n = 0; n < keys_; ++n) {
      const double recomputed = (p[n] + error[n]) * (1 + lse_error);
      const double highest = recomputed + rounding_of(recomputed, operand, underflow);
      const double centred = std::abs(dp[n] - delta);
      weights_centred += error[n] * centred;
      rounding_plain += rounding[n] * std::abs(dp[n]);
      rounding_centred += rounding[n] * centred;
      dp_errors += highest * dp_error[n];
      p_error[n] = highest - p[n];
    }
    return {weights_centred, rounding_plain, rounding_centred, dp_errors};
  }

  // The most that the products in rowsum(dO * O) can add up to.
  double delta_magnitude(Index r) const {
    return (b_.d_out_magnitude.row(r) * (f_.out.row(r).abs() + fb_.out.row(r))).sum();
  }

  // Step 10: the error of Delta, whether it is rowsum(dO * O) or rowsum(P * dP). A weight errs alike in all
  // channels of O, so its error meets dP = dO.v rather than |dO|.|v|.
  double delta_error(Index r, const Sums& sums) const {
    const auto d_out = b_.d_out_magnitude.row(r);
    const auto channels = static_cast<double>(d_out.size());
    const double rounded_sum = fb_.rounded_sum[r];
    const double from_weights = sums.weights_centred / (1 - fb_.sum_error[r]);
    const double from_rounding = std::max(
        sums.rounding_plain, (sums.rounding_centred + rounded_sum * from_weights) / (1 - rounded_sum));
    const double from_channels = (d_out * fb_.channel_error.row(r)).sum();
    const double from_sum = compound(channels + 1, kStep) * delta_magnitude(r);
    double error = from_weights + from_rounding + from_channels + from_sum + sums.dp_errors +
                   kFlushLimit * (channels + f_.out.row(r).abs().sum());
    if (r_.precision.delta && !(d_out == 0).all()) {
      error += r_.unit * (delta_magnitude(r) + from_sum) + channels * r_.underflow;
      error += r_.unit * (std::abs(g_.delta[r]) + error) + r_.underflow;
    }
    if (block_.d_lse(r) != 0) error += r_.through_lse(std::abs(g_.delta[r]) + error, block_.d_lse(r));
    return error;
  }

  // Step 11: the error and the size of dS = P (dP - Delta), leaving out P times Delta's error, which is
  // shared by the row.
  void ds_error(Index r, Stretch part, const DsErrors& row) {
    // Autograd adds P dLSE apart, so it need not cancel against the rest.
    const double delta = g_.delta[r], beside = row.delta_error + std::abs(block_.d_lse(r));
    const double *const p = f_.p[r] + part.first, *const p_error = row_->p_error.data() + part.first;
    const double *const dp = g_.dp[r] + part.first, *const dp_error = b_.dp_error[r] + part.first;
    double *const error = row_->ds_error.data(), *const size = row_->ds_size.data();
#pragma omp simd
    for (Index n = 0; n < part.count; ++n) {
      const double reach = std::abs(dp[n] - delta) + beside;
      error[n] = p_error[n] * (reach + dp_error[n]) + p[n] * dp_error[n];
      size[n] = p[n] * reach + error[n];
    }
    if (block_.null_score) {
      const Stretch real{part.first, std::min(part.count, keys_ - 1 - part.first)};
      ds_errors(real) += row.of_keys_alone * f_.p.row(r, real);
      ds_sizes(real) += row.of_keys_alone * f_.p.row(r, real);
    }
    if (!r_.precision.do_scaled) return;
    // Where the scaled dO underflows, it meets weights that add up to 1.
    const auto lost = r_.underflow * (block_.v_sums.segment(part.first, part.count) + row.largest_v_sum) *
                      (f_.scores.row(r, part) > -kInfinity).cast<double>();
    ds_errors(part) += lost;
    ds_sizes(part) += lost;
  }

  // Autograd gives a maximum that was subtracted the negated sum of the row's dS. That sum is 0 but for its
  // errors, which go to whichever key had the largest rounded score. It takes the whole row as one stretch.
  void through_maximum(Index r, double delta_error) {
    const double sum = row_->ds_error.sum() + delta_error + compound(3, r_.unit) * row_->ds_size.sum() +
                       std::min(row_->ds_size.sum(), block_.visible[r] * r_.underflow);
    const double slack = 2 * (fb_.dot_error[r] + compound(3, r_.unit) * std::abs(f_.max[r]));
    const Grid::Row added = (f_.scores.row(r) >= f_.max[r] - slack).cast<double>() * sum;
    row_->ds_error += added;
    row_->ds_size += added;
  }

  // The gradient of a score is dS before the slope and the scale. It may be rounded as dS is.
  void bound_d_scores(Index r, Stretch part, double delta_error) {
    const double steps = 1 + r_.ds_roundings(false);
    const double relative = std::expm1(steps * r_.operand + 2 * kStep);
    const auto size = ds_sizes(part);
    auto error = b_.d_scores.row(r, part);
    error = ds_errors(part) + delta_error * f_.p.row(r, part) + relative * size +
            (doublings(steps) * size).min(steps * r_.underflow);
    if (block_.null_score && part.first + part.count == keys_)
      error[part.count - 1] += Roundings::null_key_complement(std::abs(g_.delta[r]) + delta_error);
    if (fb_.weight_ceiling[r] > 0) error = (size > 0).select(kAnyFinite, error);
    error = (size <= largest_finite(r_.type)).select(error, kInfinity);
  }

  // dS is multiplied by the softcap's slope.
  void slope_ds(Index r, Stretch part) {
    const double *const p = f_.p[r] + part.first, *const tanh = f_.tanh[r] + part.first;
    const double* const tanh_error = fb_.tanh_error[r] + part.first;
    double *const error = row_->ds_error.data(), *const size = row_->ds_size.data();
    double* const sloped = b_.sloped_p[r] + part.first;
#pragma omp simd
    for (Index n = 0; n < part.count; ++n) {
      const double gain = 1 - tanh[n] * tanh[n];
      const double of_gain = gain_error(tanh[n], tanh_error[n]);
      error[n] = error[n] * gain + size[n] * of_gain;
      size[n] *= gain + of_gain;
      sloped[n] = p[n] * gain;
    }
  }

  const Grid& sloped_p() const { return capped_ ? b_.sloped_p : f_.p; }

  // dS is scaled and rounded, in either order. Returns the sum of its sizes.
  double round_ds(Index r, Stretch part, const DsErrors& row) {
    const double steps = 1 + r_.ds_roundings(capped_);
    const double underflow = r_.underflow * either_scale() * steps, if_tiny = doublings(steps);
    const double scale = r_.scale, relative = row.rounding, dq_sum = row.dq_sum, dk_sum = dk_sum_;
    const double delta_error = row.delta_error;
    const double *const ds_error = row_->ds_error.data(), *const size = row_->ds_size.data();
    const double* const p = sloped_p()[r] + part.first;
    double *const dq = b_.dq_weights[r] + part.first, *const dk = b_.dk_weights[r] + part.first;
    double* const key_sizes = b_.ds_size_sums[band_] + part.first;
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (Index n = 0; n < part.count; ++n) {
      const double scaled = scale * size[n];
      const double rounding = relative * scaled + std::min(if_tiny * scaled, underflow);
      const double error = scale * ds_error[n] + rounding;
      dq[n] = error + dq_sum * (scaled + rounding);
      dk[n] = error + dk_sum * (scaled + rounding) + scale * delta_error * p[n];
      sum += size[n];
      key_sizes[n] += size[n];
    }
    return sum;
  }

  // Step 12 for the queries. Delta's error is one number for the whole row, so the keys' signs may cancel it.
  void bound_dq() {
    multiply(b_.mean_key, sloped_p(), block_.k());
    multiply(b_.dq, b_.dq_weights, block_.k().abs());
    const DType type = r_.type;
    const Index channels = b_.dq.columns();
    for (Index r = 0; r < b_.dq.rows(); ++r) {
      const double shared = r_.scale * b_.delta_error[r], floor = b_.dq_floor[r];
      const double *const exact = g_.dq[r], *const mean_key = b_.mean_key[r];
      double* const bound = b_.dq[r];
#pragma omp simd
      for (Index c = 0; c < channels; ++c) {
        const double from_delta = shared > 0 ? shared * std::abs(mean_key[c]) : 0.0;
        bound[c] = with_final_rounding(type, exact[c], bound[c] + from_delta + floor);
      }
    }
  }

  const Block& block_;
  const Roundings& r_;
  const Forward& f_;
  const Backward& g_;
  const ForwardBounds& fb_;
  BackwardBounds& b_;
  const Index keys_;
  const bool capped_, bounds_d_scores_;
  const double dk_sum_, dv_sum_;  // the relative errors of the sums over queries
  Index band_ = 0;
  BackwardRow* row_ = nullptr;
};

}  // namespace

void bound_dp(const Block& block, const Roundings& roundings, Index r, const Grid& d_out_magnitude,
              const Grid& dp, Grid& error) {
  const auto d_out = d_out_magnitude.row(r);
  const auto terms = static_cast<double>((d_out != 0).count());
  auto row = error.row(r);
  row =
      std::expm1((terms + 1) * kStep + 2 * roundings.input + roundings.d_out_scaled * roundings.unit) * row +
      kFlushLimit * (block.v_sums + (d_out.sum() + terms));
  if (roundings.precision.dp) row += roundings.unit * (dp.row(r).abs() + row) + roundings.underflow;
}

void bound_backward(const Block& block, const Roundings& roundings, Summands queries, const Forward& forward,
                    const Backward& backward, const ForwardBounds& forward_bounds, BackwardBounds& bounds,
                    KeyErrors& key_errors) {
  BackwardAnalysis(block, roundings, queries, forward, backward, forward_bounds, bounds).run(key_errors);
}

}  // namespace attncheck
