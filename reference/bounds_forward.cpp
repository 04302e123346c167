#include "reference/bounds.hpp"

namespace attncheck {
namespace {

class ForwardAnalysis {
 public:
  ForwardAnalysis(const Block& block, const Roundings& roundings, const Forward& forward,
                  ForwardBounds& bounds)
      : block_(block),
        problem_(block.problem),
        r_(roundings),
        f_(forward),
        b_(bounds),
        keys_(block.key_count()) {}

  void start() {
    const Index rows = block_.row_count();
    b_.weight_rounding.reshape(rows, keys_);
    b_.weight_error.reshape(rows, keys_);
    b_.eta.resize(keys_);
    b_.squared_error.resize(keys_);
    if (problem_.softcap) b_.tanh_error.reshape(rows, keys_);
    b_.out.reshape(rows, f_.out.columns());
    b_.channel_error.reshape(rows, f_.out.columns());
    for (Column* column : {&b_.lse, &b_.weight_ceiling, &b_.sum_error, &b_.rounded_sum, &b_.lse_rounding,
                           &b_.weight_spread, &b_.rounding_spread, &b_.dot_error})
      column->setZero(rows);

    load(b_.q_magnitude, block_.q().abs());
    multiply_transposed(b_.dot_magnitude, b_.q_magnitude, block_.k().abs());
  }

  void run_to_step_4() {
    start();
    for (Index r = 0; r < block_.row_count(); ++r) weight_error(r);
  }

  void run() {
    const Index rows = block_.row_count();
    start();
    for (Index r = 0; r < rows; ++r) {
      if (!overflows(r) && (bound_weights(r) || cap_weights(r))) continue;
      b_.lse[r] = b_.weight_ceiling[r] = kInfinity;
      b_.out.row(r).setConstant(kInfinity);
      b_.weight_error.row(r) = b_.weight_rounding.row(r).setZero();
    }
    multiply(b_.rounded_values, b_.weight_rounding, block_.v().abs());
    multiply(b_.mean_square, f_.p, block_.v().square());
    for (Index r = 0; r < rows; ++r) {
      if (b_.weight_ceiling[r] == 0) {
        bound_results(r);
      } else if (b_.lse[r] != kInfinity) {
        cap_results(r);
      }
    }
  }

 private:
  // At a hidden key this may be anything.
  auto dot(Index r) const { return problem_.changes_dots() ? f_.dot.row(r) : f_.scores.row(r); }

  auto sees(Index r) const { return f_.scores.row(r) > -kInfinity; }

  // The largest of the values, which are not negative, at the keys that row r sees.
  double largest_seen(Index r, const double* values) const {
    const double* const scores = f_.scores[r];
    int64_t largest = 0;  // compilers vectorise a maximum only of integers
    for (Index n = 0; n < keys_; ++n)
      largest =
          std::max(largest, std::bit_cast<int64_t>(values[n]) & (scores[n] > -kInfinity ? INT64_MAX : 0));
    return std::bit_cast<double>(largest);
  }

  // Whether a value that the kernel holds in the input type is too large for it. A hidden key's score is no
  // excuse, since the kernel must replace it.
  bool overflows(Index r) const {
    const double largest = largest_finite(r_.type);
    if (r_.precision.q_scaled && r_.scale * b_.q_magnitude.row(r).maxCoeff() > largest) return true;
    if (r_.precision.k_scaled && r_.scale * block_.head.largest_k > largest) return true;
    return r_.precision.scores && std::max(1.0, r_.scale) * largest_seen(r, b_.dot_magnitude[r]) > largest;
  }

  // Step 1: the error of scale * q.k.
  void dot_error(Index r) {
    const auto q = b_.q_magnitude.row(r);
    const auto terms = static_cast<double>((q != 0).count());  // adding a zero is exact
    const double relative = std::expm1((terms + 1) * kStep + 2 * r_.input + r_.prescaled * r_.unit);
    const double flushed = kFlushLimit * std::max(1.0, r_.scale);
    const double per_q = flushed + (r_.precision.k_scaled ? r_.underflow : 0);
    const double per_k = flushed + (r_.precision.q_scaled ? r_.underflow : 0);
    Grid::Row& error = b_.score_error;
    error = relative * r_.scale * b_.dot_magnitude.row(r) + (per_q * q.sum() + flushed * terms) +
            per_k * block_.k_sums;
    // Rounded before and after the scale.
    if (r_.precision.scores)
      error += compound(2, r_.unit) * (dot(r).abs() + error) + r_.underflow * (1 + r_.scale);
  }

  // Step 2: the error of softcap * tanh(dot / softcap).
  void capped_error(Index r) {
    const double cap = *problem_.softcap;
    const double relative =
        (r_.type == DType::kFp32 ? 0 : kFastTanhError) + (r_.precision.scores ? 3 * r_.unit : 0);
    const double *const dots = f_.dot[r], *const tanh = f_.tanh[r];
    double *const error = b_.score_error.data(), *const tanh_error = b_.tanh_error[r];
#pragma omp simd
    for (Index n = 0; n < keys_; ++n) {
      const double argument = (error[n] + 2 * kStep * std::abs(dots[n])) / cap;
      const double slope = std::min(1 - tanh[n] * tanh[n] + argument, 1.0);
      // The constant pays for a tanh built from an exponential, whose error does not shrink near 0.
      tanh_error[n] = slope * argument + relative * std::abs(tanh[n]) + 4 * kStep;
      error[n] = cap * tanh_error[n];
    }
  }

  // Step 3, first part: the steps that add up a score err in proportion to the magnitudes of its addends.
  void addends_error(Index r) {
    const double addends = (problem_.bias.empty() ? 0 : 1) + (problem_.alibi_slopes.empty() ? 0 : 2);
    const double steps = 4 * kStep + (r_.precision.scores ? addends * r_.unit : 0);
    const Index i = block_.rows[r];
    Grid::Row& error = b_.score_error;
    error += steps * problem_.softcap.value_or(1) * (problem_.softcap ? f_.tanh.row(r) : dot(r)).abs();
    if (!problem_.alibi_slopes.empty()) {
      // Causal kernels add slope * j alone, so the positions count, not just their distance.
      const double slope = std::abs(problem_.alibi_slopes[block_.h]);
      const auto position = static_cast<double>(std::abs(query_position(problem_, block_.b, i)));
      error += steps * slope * (position + block_.key_positions.abs());
    }
    b_.dot_error[r] = largest_seen(r, error.data());
    if (!problem_.bias.empty()) {
      const float* const bias = problem_.bias.row(block_.b, block_.h, i);
      block_.for_each_key(
          [=, to = error.data()](Index n, Index key) { to[n] += steps * std::abs(bias[key]); });
    }
  }

  // Step 3: eta, the error of the logarithm of each weight. It is 0 for a hidden key. Returns the largest.
  double log_weight_error(Index r) {
    dot_error(r);
    if (problem_.softcap) capped_error(r);
    addends_error(r);
    const double max = f_.max[r];
    const double per_depth = 3 * kStep + (r_.precision.scores ? r_.unit : 0);
    const double rescales = block_.visible[r] * r_.rescale;
    const double shared = kStep * std::abs(max) + kExpError + rescales;
    const double *const scores = f_.scores[r], *const score_error = b_.score_error.data();
    double* const eta = b_.eta.data();
#pragma omp simd
    for (Index n = 0; n < keys_; ++n) {
      const double sum = score_error[n] + per_depth * (max - scores[n]) + shared;
      eta[n] = scores[n] > -kInfinity ? sum : 0.0;
    }
    return b_.eta.maxCoeff();
  }

  // Step 4: from eta to the error of each weight.
  void weight_error(Index r) {
    const double largest_eta = log_weight_error(r);
    const double *const p = f_.p[r], *const eta = b_.eta.data();
    double *const error = b_.weight_error[r], *const squared = b_.squared_error.data();
    const auto from_small_eta = [=](Index n) {
      const double relative = eta[n] * (1 + eta[n]);  // at least expm1(eta), up to eta = 1
      error[n] = p[n] * relative;
      squared[n] = error[n] * relative;
    };
    if (largest_eta <= 1) {
#pragma omp simd
      for (Index n = 0; n < keys_; ++n) from_small_eta(n);
      return;
    }
    for (Index n = 0; n < keys_; ++n) {
      from_small_eta(n);
      if (eta[n] <= 1) continue;
      error[n] = std::exp(f_.scores[r][n] - f_.lse[r] + eta[n]);
      squared[n] = std::exp(f_.scores[r][n] - f_.lse[r] + 2 * eta[n]);
    }
  }

  // Step 5: what rounding the weights adds. Returns false if the weights have no relative bound.
  bool bound_weights(Index r) {
    weight_error(r);
    const double sum_error = b_.weight_error.row(r).sum();
    if (!(sum_error < kLargestSumError)) return false;

    const double growth = 1 / (1 - sum_error);
    const double operand = r_.operand, underflow = r_.underflow;
    const double *const p = f_.p[r], *const error = b_.weight_error[r],
                        *const squared = b_.squared_error.data();
    double* const rounding = b_.weight_rounding[r];
    double rounded_sum = 0, weight_variance = 0, rounding_variance = 0;
#pragma omp simd reduction(+ : rounded_sum, weight_variance, rounding_variance)
    for (Index n = 0; n < keys_; ++n) {
      const double highest = (p[n] + error[n]) * growth;
      rounding[n] = rounding_of(highest, operand, underflow);
      const double share = rounding[n] / std::max(highest, std::numeric_limits<double>::min());
      rounded_sum += rounding[n];
      weight_variance += squared[n];
      rounding_variance += share * share * (p[n] + 2 * error[n] + squared[n]);
    }
    b_.sum_error[r] = sum_error;
    b_.rounded_sum[r] = rounded_sum;
    b_.weight_spread[r] = std::sqrt(weight_variance) * growth;
    b_.rounding_spread[r] = std::sqrt(rounding_variance) * growth;
    return rounded_sum < kLargestSumError;
  }

  // Weights with no relative bound still have a range: up to 1 in this pass, and up to the ceiling when they
  // are computed again. A bias is added in the same way each time, so its rounding does not count. Returns
  // false if a score or a weight can overflow.
  bool cap_weights(Index r) {
    const double largest = largest_finite(r_.type);
    const double largest_score = largest_finite(r_.precision.scores ? r_.type : DType::kFp32);
    // A fused multiply-add leaves the maximum's own rounding in the exponent.
    const double residue = 4 * kStep * sees(r).select(dot(r).abs(), 0).maxCoeff();
    if (!(std::abs(f_.max[r]) + b_.dot_error[r] <= largest_score && std::exp(residue) <= largest))
      return false;

    const double rounded = 1 + r_.operand + kExpError;
    const double ceiling = rounded * std::exp(2 * b_.dot_error[r]);
    b_.weight_ceiling[r] = ceiling <= largest ? ceiling : kInfinity;
    b_.weight_rounding.row(r) = sees(r).cast<double>() * rounded;
    b_.weight_error.row(r) = sees(r).cast<double>() * ceiling;
    b_.sum_error[r] = b_.rounded_sum[r] = 0;
    return true;
  }

  // The output is then at most the sum of |V|.
  void cap_results(Index r) {
    const double summing = 1 + r_.product(SumOf::kOut, block_.terms(r));
    for (Index c = 0; c < f_.out.columns(); ++c) {
      const double out = f_.out[r][c];
      b_.out[r][c] = with_final_rounding(r_.type, out, std::abs(out) + summing * b_.rounded_values[r][c]);
    }
    b_.channel_error.row(r) = b_.out.row(r);
  }

  // Steps 6 and 7: the output and LSE.
  void bound_results(Index r) {
    const bool empty = block_.visible[r] == 0;
    const Summands terms = block_.terms(r);
    const double merges = empty ? 0 : 2 * r_.mesh * kStep * std::abs(f_.lse[r]);
    const double rounded_sum = b_.rounded_sum[r];
    const double weight_spread = b_.weight_spread[r], rounding_spread = b_.rounding_spread[r];
    // P |V| is at most rounded_values times the last factor.
    const double summing = (r_.product(SumOf::kOut, terms) + std::expm1(merges)) * (1 / r_.operand + 1);
    const double floor = r_.product_floor(SumOf::kOut, {terms.count + 1, terms.blocks}, r_.renormalised);
    const double dividing = std::expm1((terms.count + 3) * kStep + r_.renormalised * r_.unit);
    const double growth = 1 / (1 - rounded_sum);

    const DType type = r_.type;
    const Index channels = f_.out.columns();
    const double *const out = f_.out[r], *const mean_square = b_.mean_square[r];
    const double* const rounded_values = b_.rounded_values[r];
    double *const bound = b_.out[r], *const channel_error = b_.channel_error[r];
#pragma omp simd
    for (Index c = 0; c < channels; ++c) {
      const double deviation = std::sqrt(std::max(mean_square[c] - out[c] * out[c], 0.0));
      const double from_weights = weight_spread * deviation;
      const double magnitude = std::abs(out[c]) + from_weights;
      // The row sum may come from the weights before or after they are rounded.
      const double if_sum_is_rounded = growth * std::min(rounded_values[c] + rounded_sum * magnitude,
                                                         rounding_spread * (deviation + from_weights));
      const double from_rounding = std::max(rounded_values[c], if_sum_is_rounded);
      const double from_sums = summing * rounded_values[c] + floor;
      const double from_division = dividing * (magnitude + from_rounding + from_sums);
      bound[c] = with_final_rounding(type, out[c], from_weights + from_rounding + from_sums + from_division);
      channel_error[c] = bound[c] - from_weights - from_rounding;
    }
    if (empty) return;

    const double log_sum = f_.lse[r] - f_.max[r];
    b_.lse_rounding[r] = -std::log1p(-rounded_sum);
    b_.lse[r] = -std::log1p(-b_.sum_error[r]) + b_.lse_rounding[r] + compound(terms.count, kStep) +
                4 * kStep * (1 + log_sum) + 2 * kStep * std::abs(f_.max[r]) + merges;
  }

  const Block& block_;
  const AttentionProblem& problem_;
  const Roundings& r_;
  const Forward& f_;
  ForwardBounds& b_;
  const Index keys_;
};

}  // namespace

void bound_forward(const Block& block, const Roundings& roundings, const Forward& forward,
                   ForwardBounds& bounds) {
  ForwardAnalysis(block, roundings, forward, bounds).run();
}

void bound_unrounded_weights(const Block& block, const Roundings& roundings, const Forward& forward,
                             ForwardBounds& bounds) {
  ForwardAnalysis(block, roundings, forward, bounds).run_to_step_4();
}

}  // namespace attncheck
