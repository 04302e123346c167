#include "reference/probable_terms.hpp"

namespace attncheck {
namespace {

// How often the running maximum rises, from whichever end the keys are taken.
double count_rescales(const double* scores, Index keys) {
  double forwards = 0, backwards = 0, first_max = -kInfinity, last_max = -kInfinity;
  for (Index n = 0; n < keys; ++n) {
    forwards += scores[n] > first_max ? 1 : 0;
    first_max = std::max(first_max, scores[n]);
    backwards += scores[keys - 1 - n] > last_max ? 1 : 0;
    last_max = std::max(last_max, scores[keys - 1 - n]);
  }
  return std::max(forwards, backwards);
}

}  // namespace

void BlockErrors::compute(EmptyRows empty_rows) {
  attend(block_, empty_rows, f_);
  compute_errors();
}

void BlockErrors::recompute(std::span<const QueryErrors> queries) {
  score(block_, f_);
  for (Index r = 0; r < block_.row_count(); ++r) {
    const QueryErrors& query = queries[r];
    f_.max[r] = query.max;
    f_.lse[r] = query.lse;
    if (query.empty) {
      f_.p.row(r).setConstant(query.top_weight);
    } else {
      exponentiate_row(r, f_);
      f_.p.row(r) *= query.top_weight;
    }
  }
  compute_errors();
}

// Steps 1 to 4 and 9, as in the worst case.
void BlockErrors::compute_errors() {
  bound_unrounded_weights(block_, r_, f_, bounds_);
  if (!block_.problem.has_gradients()) return;
  load(d_out_, block_.d_out());
  load(d_out_magnitude_, block_.d_out().abs());
  multiply_transposed(dp_, d_out_, block_.v());
  multiply_transposed(dp_error_, d_out_magnitude_, block_.v().abs());
  for (Index r = 0; r < block_.row_count(); ++r) bound_dp(block_, r_, r, d_out_magnitude_, dp_, dp_error_);
}

// Step 17: the row sum and LSE.
QueryErrors BlockErrors::query(Index r, const float* kernel_out, ProbableSums& sums) const {
  const auto p = f_.p.row(r), p_error = bounds_.weight_error.row(r);
  QueryErrors query{};
  query.empty = block_.visible[r] == 0;
  query.max = f_.max[r];
  query.top_weight = p.maxCoeff();
  query.lse = f_.lse[r];
  query.d_lse = block_.d_lse(r);
  query.delta = block_.problem.has_gradients() ? (p * dp_.row(r)).sum() : 0;

  const double omega = p_error.sum();
  if (!(omega < kLargestSumError)) return query;
  const Grid::Row highest = (p + p_error) / (1 - omega);
  const bool with_fp8 = r_.precision.fp8_row_sum;
  query.highest_weight = highest.maxCoeff();
  const auto lost = [&](double weight) { return weight_drift(r_, weight, query.highest_weight, with_fp8); };
  const Grid::Row rounding =
      highest.unaryExpr([&](double weight) { return weight_noise(r_, weight, with_fp8); });
  double tau = sums.noise_of(p, rounding).probable() + 2 * r_.input;
  if (r_.coarse) tau += highest.unaryExpr(lost).sum();
  query.resolved = tau < kLargestSumError;
  if (!query.resolved) return query;

  // A rescale costs a whole step for its exponential, and half of one for its product.
  query.steps = block_.terms(r).count + 3 * count_rescales(f_.scores[r], block_.key_count());
  const DeclaredSums declared =
      r_.coarse ? declared_sums(block_, r_, f_, bounds_.weight_error, r) : DeclaredSums();
  const double log_row_sum =
      -std::log1p(-omega) - std::log1p(-tau) + query.steps * kStepBias + declared.row_sum;
  query.row_sum = std::expm1(log_row_sum + 3 * kStep + r_.renormalised * r_.unit + declared.last_factor);
  query.of_values = declared.of_values;
  query.value_floor = declared.floor;
  query.recomputed = kStep;
  if (query.empty) return query;

  const double log_sum = query.lse - query.max;
  const double merges = 2 * r_.mesh * kStep * std::abs(query.lse);
  query.merges = std::expm1(merges);
  query.lse_error = log_row_sum + 4 * kStep * (1 + log_sum) + 2 * kStep * std::abs(query.max) + merges;
  if (r_.precision.lse) query.lse_error += r_.logarithm_rounding(std::abs(query.lse) + query.lse_error);
  query.recomputed = std::expm1(query.lse_error + kStep * (std::abs(query.lse) + 3 * log_sum));
  if (block_.problem.has_gradients()) add_delta(query, r, kernel_out, rounding, sums);
  return query;
}

// Step 19: Delta. It may come from the O that the kernel returned, from another rounding of O, or from P and
// dP.
void BlockErrors::add_delta(QueryErrors& query, Index r, const float* kernel_out, const Grid::Row& rounding,
                            ProbableSums& sums) const {
  const auto d_out = d_out_.row(r);
  const Index channels = d_out.size();
  const Grid::Row out = Eigen::Array<float, 1, Eigen::Dynamic>::Map(kernel_out, channels).cast<double>();
  query.delta_seen = (d_out * (out - f_.out.row(r))).sum();

  const Grid::Row of_out =
      d_out.abs() * out.unaryExpr([&](double x) { return rounding_error(r_.type, std::abs(x)); });
  Noise noise = sums.noise_of(f_.p.row(r), rounding * dp_.row(r));
  // An earlier rounding of O is relative, so it can be twice as large.
  noise.worst += (1 + 2 * r_.renormalised) * of_out.sum();
  noise.squares += (1 + 4 * r_.renormalised) * of_out.square().sum();
  const double of_row_sum = query.recomputed * std::abs(query.delta);
  query.delta_noise = std::sqrt(noise.squares) + of_row_sum;

  const double magnitude = (d_out * out).abs().sum();
  const auto p = f_.p.row(r), p_error = bounds_.weight_error.row(r);
  const double of_terms =
      ((p_error + 2 * r_.input * p) * dp_.row(r).abs() + (p + p_error + rounding) * dp_error_.row(r)).sum();
  query.delta_drift = (1 + query.recomputed) * of_terms +
                      compound(static_cast<double>(channels + 1), kStep) * magnitude +
                      kFlushLimit * (static_cast<double>(channels) + out.abs().sum());
  if (r_.precision.delta && !(d_out == 0).all()) {
    query.delta_drift +=
        r_.unit * (1 + r_.unit) * (magnitude + std::abs(query.delta) + std::abs(query.delta_seen)) +
        static_cast<double>(channels + 1) * r_.underflow;
  }
  if (query.d_lse != 0)
    query.delta_drift += r_.through_lse(std::abs(query.delta) + std::abs(query.delta_seen), query.d_lse);
  query.delta_error = std::abs(query.delta_seen) + noise.probable() + of_row_sum + query.delta_drift;
  if (block_.null_score)
    query.delta_alone =
        Roundings::delta_of_keys_alone(query.delta, query.delta_error, p.head(p.size() - 1).sum());
}

}  // namespace attncheck
