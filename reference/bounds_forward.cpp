#include "reference/bounds.hpp"

namespace attncheck {
namespace {

using Row = Eigen::Array<double, 1, Eigen::Dynamic>;

// Beyond this relative error of a row's sum, the analysis no longer holds and the row has no bound.
constexpr double kLargestSumError = 0.5;

class ForwardAnalysis {
 public:
  ForwardAnalysis(const AttentionProblem& problem, const Roundings& roundings, const KvMagnitudes& head,
                  const RowBlock& block, const Forward& forward)
      : problem_(problem),
        r_(roundings),
        head_(head),
        block_(block),
        f_(forward),
        keys_(forward.keys.size()) {}

  ForwardBounds run() {
    const Index rows = f_.p.rows();
    dot_magnitude_ = times_transposed(f_.q.abs(), key_rows(head_.k, f_.keys));
    bounds_.unbounded.assign(static_cast<size_t>(rows), false);
    bounds_.weight_error.resize(rows, keys_);
    bounds_.weight_rounding.resize(rows, keys_);
    if (problem_.softcap) bounds_.tanh_error.resize(rows, keys_);
    bounds_.sum_error = bounds_.lse_rounding = weight_spread_ = rounding_spread_ = Column::Zero(rows);
    for (Index r = 0; r < rows; ++r) bound_weights(r);

    const Grid rounded_values = times(bounds_.weight_rounding, key_rows(head_.v, f_.keys));
    const Grid mean_square = times(f_.p, key_rows(head_.v_squared, f_.keys));
    const Grid deviation = (mean_square - f_.out.square()).max(0.0).sqrt();
    bounds_.out = bounds_.channel_error = Grid::Zero(rows, f_.out.cols());
    bounds_.lse = Grid::Zero(rows, 1);
    for (Index r = 0; r < rows; ++r) {
      if (bounds_.unbounded[r]) {
        bounds_.out.row(r).setConstant(kInfinity);
        bounds_.lse(r, 0) = kInfinity;
      } else {
        bound_results(r, rounded_values.row(r), deviation.row(r));
      }
    }
    return std::move(bounds_);
  }

 private:
  // Step 1: the error of scale * q.k.
  Row dot_error(Index r) const {
    const auto terms = static_cast<double>((f_.q.row(r) != 0).count());  // adding a zero is exact
    const double relative = std::expm1((terms + 1) * kStep + 2 * r_.input + r_.prescaled * r_.unit);
    const double flushed = kFlushLimit * std::max(1.0, r_.scale);
    const double per_q = flushed + (r_.precision.k_scaled ? r_.underflow : 0);
    const double per_k = flushed + (r_.precision.q_scaled ? r_.underflow : 0);
    Row error = relative * r_.scale * dot_magnitude_.row(r) +
                (per_q * f_.q.row(r).abs().sum() + flushed * terms) +
                per_k * head_.k_sum.segment(f_.keys.first, keys_).transpose();
    // Rounded before and after the scale.
    if (r_.precision.scores)
      error += compound(2, r_.unit) * (f_.dot.row(r).abs() + error) + r_.underflow * (1 + r_.scale);
    return error;
  }

  // Step 2: the error of softcap * tanh(dot / softcap).
  Row capped_error(Index r, const Row& dot_error) {
    const double cap = *problem_.softcap;
    const Row argument = (dot_error + 2 * kStep * f_.dot.row(r).abs()) / cap;
    const Row slope = (1 - f_.tanh.row(r).square() + argument).min(1.0);
    const double relative =
        (r_.type == DType::kFp32 ? 0 : kFastTanhError) + (r_.precision.scores ? 3 * r_.unit : 0);
    // The constant pays for a tanh built from an exponential, whose error does not shrink near 0.
    bounds_.tanh_error.row(r) = slope * argument + relative * f_.tanh.row(r).abs() + 4 * kStep;
    return cap * bounds_.tanh_error.row(r);
  }

  // The sum of the magnitudes that are added up to make each score.
  Row score_size(Index r) const {
    Row size = problem_.softcap ? Row(*problem_.softcap * f_.tanh.row(r).abs()) : Row(f_.dot.row(r).abs());
    const Index i = block_.rows[r];
    if (!problem_.bias.empty()) {
      const float* bias = problem_.bias.row(block_.b, block_.h, i) + f_.keys.first;
      for (Index n = 0; n < keys_; ++n) size[n] += std::abs(bias[n]);
    }
    if (!problem_.alibi_slopes.empty()) {
      // Causal kernels add slope * j alone, so the positions count, not just their distance.
      const double slope = std::abs(problem_.alibi_slopes[block_.h]);
      const Index position = std::abs(query_position(problem_, i));
      for (Index n = 0; n < keys_; ++n) {
        size[n] +=
            slope * static_cast<double>(position + std::abs(key_position(problem_, f_.keys.first + n)));
      }
    }
    return size;
  }

  // Step 3: eta, the error of the logarithm of each weight. It is 0 for a hidden key.
  Row log_weight_error(Index r) {
    Row eta = dot_error(r);
    if (problem_.softcap) eta = capped_error(r, eta);
    const double rounded = r_.precision.scores ? r_.unit : 0;
    const double addends = (problem_.bias.empty() ? 0 : 1) + (problem_.alibi_slopes.empty() ? 0 : 2);
    const double rescales = f_.visible[r] * kStep;
    const auto scores = f_.scores.row(r);
    const Row size = score_size(r);
    eta += (4 * kStep + addends * rounded) * size + (3 * kStep + rounded) * (f_.max[r] - scores) +
           (kStep * std::abs(f_.max[r]) + kExpError + rescales);
    for (Index n = 0; n < keys_; ++n) eta[n] = scores[n] > -kInfinity ? eta[n] : 0.0;
    return eta;
  }

  // Whether a value that the kernel holds in the input type is too large for it.
  bool overflows(Index r) const {
    const double largest = largest_finite(r_.type);
    if (r_.precision.q_scaled && r_.scale * f_.q.row(r).abs().maxCoeff() > largest) return true;
    if (r_.precision.k_scaled && r_.scale * head_.k.maxCoeff() > largest) return true;
    return r_.precision.scores && std::max(1.0, r_.scale) * dot_magnitude_.row(r).maxCoeff() > largest;
  }

  // Steps 4 and 5: from eta to the error of each weight, and what rounding the weights adds.
  void bound_weights(Index r) {
    const Row eta = log_weight_error(r);
    const auto p = f_.p.row(r);
    auto error = bounds_.weight_error.row(r);
    const Row relative = eta * (1 + eta);  // at least expm1(eta), up to eta = 1
    error = p * relative;
    Row squared = error * relative;  // error^2 / p
    if (eta.maxCoeff() > 1) {
      for (Index n = 0; n < keys_; ++n) {
        if (eta[n] <= 1) continue;
        error[n] = std::exp(f_.scores(r, n) - f_.lse[r] + eta[n]);
        squared[n] = std::exp(f_.scores(r, n) - f_.lse[r] + 2 * eta[n]);
      }
    }

    const double sum_error = error.sum();
    const double growth = 1 / (1 - sum_error);
    const Row highest = (p + error) * growth;
    auto rounding = bounds_.weight_rounding.row(r);
    rounding = (r_.operand * highest).max(highest.min(r_.underflow));
    if (!(sum_error < kLargestSumError && rounding.sum() < kLargestSumError) || overflows(r)) {
      bounds_.unbounded[r] = true;
      error.setZero();
      rounding.setZero();
      return;
    }
    bounds_.sum_error[r] = sum_error;
    weight_spread_[r] = std::sqrt(squared.sum()) * growth;
    const Row rounded_share = rounding / highest.max(std::numeric_limits<double>::min());
    rounding_spread_[r] = std::sqrt((rounded_share.square() * (p + 2 * error + squared)).sum()) * growth;
  }

  // Steps 6 and 7: the output and LSE.
  void bound_results(Index r, const Row& rounded_values, const Row& deviation) {
    const bool empty = f_.visible[r] == 0;
    const double terms = empty ? static_cast<double>(keys_) : f_.visible[r];
    const double rounded_sum = bounds_.weight_rounding.row(r).sum();
    const double merges = empty ? 0 : 2 * r_.mesh * kStep * std::abs(f_.lse[r]);

    const Row from_weights = weight_spread_[r] * deviation;
    const Row magnitude = f_.out.row(r).abs() + from_weights;
    // The row sum may come from the weights before or after they are rounded.
    const Row if_sum_is_rounded =
        (rounded_values + rounded_sum * magnitude).min(rounding_spread_[r] * (deviation + from_weights)) /
        (1 - rounded_sum);
    const Row from_rounding = rounded_values.max(if_sum_is_rounded);

    const Row weighted_values = rounded_values * (1 / r_.operand + 1);  // at least P |V|
    const Row from_sums =
        (r_.product(terms) + std::expm1(merges)) * weighted_values + r_.product_floor(terms + 1);
    const Row from_division = compound(terms + 3, kStep) * (magnitude + from_rounding + from_sums);
    const Row error = from_weights + from_rounding + from_sums + from_division;
    bounds_.out.row(r) = with_final_rounding(r_.type, f_.out.row(r), error);
    bounds_.channel_error.row(r) = bounds_.out.row(r) - from_weights - from_rounding;
    if (empty) return;

    const double log_sum = f_.lse[r] - f_.max[r];
    bounds_.lse_rounding[r] = -std::log1p(-rounded_sum);
    bounds_.lse(r, 0) = -std::log1p(-bounds_.sum_error[r]) + bounds_.lse_rounding[r] +
                        compound(terms, kStep) + 4 * kStep * (1 + log_sum) + 2 * kStep * std::abs(f_.max[r]) +
                        merges;
  }

  const AttentionProblem& problem_;
  const Roundings& r_;
  const KvMagnitudes& head_;
  const RowBlock& block_;
  const Forward& f_;
  const Index keys_;

  Grid dot_magnitude_;  // |Q| |K|'
  // Root mean squares, under P, of the relative errors of the weights and of their rounding.
  Column weight_spread_, rounding_spread_;
  ForwardBounds bounds_;
};

}  // namespace

ForwardBounds bound_forward(const AttentionProblem& problem, const Roundings& roundings,
                            const KvMagnitudes& head, const RowBlock& block, const Forward& forward) {
  return ForwardAnalysis(problem, roundings, head, block, forward).run();
}

}  // namespace attncheck
