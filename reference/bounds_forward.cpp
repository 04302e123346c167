#include "reference/bounds.hpp"

namespace attncheck {
namespace {

// What the analysis holds of the row that a thread has at hand.
struct ForwardRow {
  Grid::Row score_error;    // of the stretch at hand
  Grid::Row eta;            // the error of the logarithm of each weight; of the whole row only for FP8
  Grid::Row squared_error;  // weight_error^2 / P
};

// Each thread has its own.
class ForwardAnalysis {
 public:
  ForwardAnalysis(const Block& block, const Roundings& roundings, const Forward& forward,
                  ForwardBounds& bounds)
      : block_(block),
        problem_(block.problem),
        r_(roundings),
        f_(forward),
        b_(bounds),
        keys_(block.key_count()),
        row_(row_of_this_thread()) {
    row_.score_error.resize(kStretchColumns);
    row_.eta.resize(r_.fp8_unit > 0 ? keys_ : kStretchColumns);
    row_.squared_error.resize(keys_);
  }

  void start() {
    const Index rows = block_.row_count();
    b_.weight_rounding.reshape(rows, keys_);
    b_.weight_error.reshape(rows, keys_);
    if (problem_.softcap) b_.tanh_error.reshape(rows, keys_);
    b_.out.reshape(rows, f_.out.columns());
    b_.channel_error.reshape(rows, f_.out.columns());
    for (Column* column : {&b_.lse, &b_.weight_ceiling, &b_.sum_error, &b_.rounded_sum, &b_.lse_rounding,
                           &b_.weight_spread, &b_.rounding_spread, &b_.dot_error})
      column->setZero(rows);

    load(b_.q_magnitude, block_.q().abs());
    if (r_.changes_operands()) bound_operands(block_, r_, b_.q_magnitude, b_.operands);
    multiply_transposed(b_.dot_magnitude, b_.q_magnitude, block_.k().abs());
  }

  void run_to_step_4() {
    start();
    for (Index r = 0; r < block_.row_count(); ++r) weight_errors(r);
  }

  void run() {
    const Index rows = block_.row_count();
    start();
    if (r_.fp8_unit > 0) b_.fp8_rounding.reshape(rows, keys_);
    in_pieces(rows, block_.band_rows(), [&](Index /*band*/, Index first, Index end) {
      ForwardAnalysis own(block_, r_, f_, b_);
      for (Index r = first; r < end; ++r) own.bound_row_of_weights(r);
    });
    multiply(b_.rounded_values, b_.weight_rounding, block_.v().abs());
    multiply(b_.mean_square, f_.p, block_.v().square());
    if (r_.coarse) {
      multiply(b_.weighted_values, f_.p, block_.v().abs());
      multiply(b_.erring_values, b_.weight_error, block_.v().abs());
    }
    if (has_fp8_values()) multiply(b_.fp8_values, b_.fp8_rounding, block_.v().abs());
    block_.for_each_row([&](Index r) {
      if (b_.weight_ceiling[r] == 0) {
        r_.coarse ? bound_results<true>(r) : bound_results<false>(r);
      } else if (b_.lse[r] != kInfinity) {
        cap_results(r);
      }
    });
  }

 private:
  static ForwardRow& row_of_this_thread() {
    thread_local ForwardRow row;
    return row;
  }

  // Steps 1 to 5.
  void bound_row_of_weights(Index r) {
    if (r_.fp8_unit > 0) b_.fp8_rounding.row(r).setZero();
    if (!overflows(r) && (bound_weights(r) || cap_weights(r))) return;
    b_.lse[r] = b_.weight_ceiling[r] = kInfinity;
    b_.out.row(r).setConstant(kInfinity);
    b_.weight_error.row(r) = b_.weight_rounding.row(r).setZero();
  }

  // At a hidden key this may be anything.
  auto dot(Index r) const { return problem_.changes_dots() ? f_.dot.row(r) : f_.scores.row(r); }

  auto dot(Index r, Stretch part) const {
    return (problem_.changes_dots() ? f_.dot : f_.scores).row(r, part);
  }

  auto score_error(Stretch part) { return Grid::Row::MapAligned(row_.score_error.data(), part.count); }
  double* eta_of(Stretch part) { return row_.eta.data() + (r_.fp8_unit > 0 ? part.first : 0); }

  auto sees(Index r) const { return f_.scores.row(r) > -kInfinity; }

  // Whether the FP8 weights meet V alone, and not the row sum.
  bool has_fp8_values() const { return r_.fp8_unit > 0 && !r_.precision.fp8_row_sum; }

  // The largest of the values, which are not negative, at the keys that row r sees.
  double largest_seen(Index r, Stretch part, const double* values) const {
    const double* const scores = f_.scores[r] + part.first;
    int64_t largest = 0;  // compilers vectorise a maximum only of integers
    for (Index n = 0; n < part.count; ++n)
      largest =
          std::max(largest, std::bit_cast<int64_t>(values[n]) & (scores[n] > -kInfinity ? INT64_MAX : 0));
    return std::bit_cast<double>(largest);
  }

  // Whether a value that the kernel holds in the input type is too large for it. A hidden key's score is no
  // excuse, since the kernel must replace it.
  bool overflows(Index r) const {
    if (!r_.coarse) return false;
    const Precision& declared = r_.precision;
    const double largest = largest_finite(r_.type);
    const double q = b_.q_magnitude.row(r).maxCoeff();
    const double k =
        block_.head.k_magnitudes.largest + (declared.k_centred ? block_.head.k_mean.maxCoeff() : 0);
    if (q * std::max(1.0, declared.q_scaled ? r_.scale : 0) > largest) return true;
    if (k * std::max(1.0, declared.k_scaled ? r_.scale : 0) > largest) return true;
    if (declared.q_fp8 && q > largest_finite(problem_.kv_dtype.value_or(r_.type))) return true;
    if ((declared.max || declared.lse) && block_.visible[r] > 0 &&
        std::abs(f_.lse[r]) * std::numbers::log2e > largest)
      return true;
    // A part of the keys may have only the lowest scores, and a maximum that is as far off as theirs.
    if (declared.max && r_.logarithm_rounding(sees(r).select(dot(r).abs(), 0).maxCoeff()) > std::log(largest))
      return true;
    if (values_overflow(block_, r_, r)) return true;
    return (declared.scores || declared.products) &&
           std::max(1.0, r_.scale) * largest_seen(r, {0, keys_}, b_.dot_magnitude[r]) > largest;
  }

  // The relative error that the declared roundings give each score of row r, if it can be known.
  std::optional<double> known_dot_error(Index r) const {
    const bool operands_are_exact = r_.dequantised == 0 && (!r_.changes_operands() || b_.operands.exact[r]);
    if (!r_.rounds_dots() || !operands_are_exact || problem_.softcap) return std::nullopt;
    return error_of_single_products(block_, r_, r);
  }

  // What step 1 needs to know of a row.
  struct DotErrors {
    bool is_known;
    double relative, of_row, per_k;
  };

  DotErrors dot_errors(Index r) const {
    const std::optional<double> known = known_dot_error(r);
    const Precision& declared = r_.precision;
    const auto q = b_.q_magnitude.row(r);
    const auto terms = static_cast<double>((q != 0).count());  // adding a zero is exact
    const double of_products = known.value_or((r_.prescaled + (declared.products ? 1 : 0)) * r_.unit);
    const double relative =
        std::expm1((terms + 1) * r_.dot_step + 2 * r_.input + r_.dequantised + of_products);
    const double flushed = kFlushLimit * std::max(1.0, r_.scale);
    const double dequantised = r_.quantised ? r_.underflow * r_.scale : 0;
    const double per_q = flushed + dequantised + (declared.k_scaled ? r_.underflow : 0);
    const double per_k =
        flushed + (problem_.q_dtype ? dequantised : 0) + (declared.q_scaled ? r_.underflow : 0);
    const double per_term = flushed + (declared.products ? r_.underflow * std::max(1.0, r_.scale) : 0);
    return {known.has_value(), relative, per_q * q.sum() + per_term * terms, per_k};
  }

  // Step 1: the error of scale * q.k.
  void dot_error(Index r, Stretch part, const DotErrors& row) {
    auto error = score_error(part);
    error = row.relative * r_.scale * b_.dot_magnitude.row(r, part) + row.of_row +
            row.per_k * block_.k_sums.segment(part.first, part.count);
    const double shift = r_.changes_operands() ? r_.scale * b_.operands.shift[r] : 0;
    if (r_.changes_operands())
      error += (1 + row.relative) * r_.scale * b_.operands.of_dots.row(r, part) + row.relative * shift;
    // Rounded before and after the scale.
    if (r_.precision.scores)
      error += compound(row.is_known ? 0 : 2, r_.unit) * (dot(r, part).abs() + shift + error) +
               r_.underflow * (1 + r_.scale);
  }

  // Step 2: the error of softcap * tanh(dot / softcap).
  void capped_error(Index r, Stretch part) {
    const double cap = *problem_.softcap;
    const double relative =
        (r_.type == DType::kFp32 ? 0 : kFastTanhError) + (r_.precision.scores ? 3 * r_.unit : 0);
    const double *const dots = f_.dot[r] + part.first, *const tanh = f_.tanh[r] + part.first;
    double *const error = row_.score_error.data(), *const tanh_error = b_.tanh_error[r] + part.first;
#pragma omp simd
    for (Index n = 0; n < part.count; ++n) {
      const double argument = (error[n] + 2 * kStep * std::abs(dots[n])) / cap;
      const double slope = std::min(1 - tanh[n] * tanh[n] + argument, 1.0);
      // The constant pays for a tanh built from an exponential, whose error does not shrink near 0.
      tanh_error[n] = slope * argument + relative * std::abs(tanh[n]) + 4 * kStep;
      error[n] = cap * tanh_error[n];
    }
  }

  // Step 3, first part: the steps that add up a score err in proportion to the magnitudes of its addends.
  void addends_error(Index r, Stretch part) {
    const double addends = (problem_.bias.empty() ? 0 : 1) + (problem_.alibi_slopes.empty() ? 0 : 2);
    const double steps = 4 * kStep + (r_.precision.scores ? addends * r_.unit : 0);
    const Index i = block_.rows[r];
    auto error = score_error(part);
    error +=
        steps * problem_.softcap.value_or(1) * (problem_.softcap ? f_.tanh.row(r, part) : dot(r, part)).abs();
    if (!problem_.alibi_slopes.empty()) {
      // Causal kernels add slope * j alone, so the positions count, not just their distance.
      const double slope = std::abs(problem_.alibi_slopes[block_.heads[r]]);
      const auto position = static_cast<double>(std::abs(query_position(problem_, block_.b, i)));
      error += steps * slope * (position + block_.key_positions.segment(part.first, part.count).abs());
    }
    b_.dot_error[r] = std::max(b_.dot_error[r], largest_seen(r, part, error.data()));
    if (!problem_.bias.empty()) {
      const float* const bias = problem_.bias.row(block_.b, block_.heads[r], i);
      const Index* const keys = block_.keys.data() + part.first;
      const Index count = std::min(part.count, std::ssize(block_.real_keys()) - part.first);
      for (Index n = 0; n < count; ++n) error[n] += steps * std::abs(bias[keys[n]]);
    }
  }

  // Step 3, under `max`: the maximum or the LSE of a key's part lies between its score and the row's LSE. It
  // is rounded once, or once for each rank.
  void merge_error(Index r, Stretch part) {
    const double whole = std::abs(f_.lse[r]);
    const double* const scores = f_.scores[r] + part.first;
    double* const error = row_.score_error.data();
#pragma omp simd
    for (Index n = 0; n < part.count; ++n)
      error[n] += r_.mesh * r_.logarithm_rounding(std::max(std::abs(scores[n]), whole) + error[n]);
  }

  // Step 3: eta, the error of the logarithm of each weight. It is 0 for a hidden key. Returns the largest.
  double log_weight_error(Index r, Stretch part, const DotErrors& row) {
    dot_error(r, part, row);
    if (problem_.softcap) capped_error(r, part);
    addends_error(r, part);
    const double max = f_.max[r];
    if (r_.precision.max && block_.visible[r] > 0) merge_error(r, part);
    // Scores that are 0 or plus or minus one number have exact differences.
    const bool rounds_depth = r_.precision.scores && (!row.is_known || problem_.changes_dots());
    const double per_depth = 3 * kStep + (rounds_depth ? r_.unit : 0);
    const double rescales = block_.visible[r] * r_.rescale;
    const double shared = kStep * std::abs(max) + r_.exp_error + rescales;
    const double *const scores = f_.scores[r] + part.first, *const of_score = row_.score_error.data();
    double* const eta = eta_of(part);
#pragma omp simd
    for (Index n = 0; n < part.count; ++n) {
      const double sum = of_score[n] + per_depth * (max - scores[n]) + shared;
      eta[n] = scores[n] > -kInfinity ? sum : 0.0;
    }
    return Grid::Row::Map(eta, part.count).maxCoeff();
  }

  // Step 4: from eta to the error of each weight.
  void weight_error(Index r, Stretch part, const DotErrors& row) {
    const double largest_eta = log_weight_error(r, part, row);
    const double *const p = f_.p[r] + part.first, *const eta = eta_of(part);
    double *const error = b_.weight_error[r] + part.first, *const squared =
                                                               row_.squared_error.data() + part.first;
    const auto from_small_eta = [=](Index n) {
      const double relative = eta[n] * (1 + eta[n]);  // at least expm1(eta), up to eta = 1
      error[n] = p[n] * relative;
      squared[n] = error[n] * relative;
    };
    if (largest_eta <= 1) {
#pragma omp simd
      for (Index n = 0; n < part.count; ++n) from_small_eta(n);
      return;
    }
    for (Index n = 0; n < part.count; ++n) {
      from_small_eta(n);
      if (eta[n] <= 1) continue;
      error[n] = std::exp(f_.scores[r][part.first + n] - f_.lse[r] + eta[n]);
      squared[n] = std::exp(f_.scores[r][part.first + n] - f_.lse[r] + 2 * eta[n]);
    }
  }

  // Steps 1 to 4 for a whole row. Returns the sum of its errors.
  double weight_errors(Index r) {
    const DotErrors row = dot_errors(r);
    double sum = 0;
    for_each_stretch(keys_, [&](Stretch part) {
      weight_error(r, part, row);
      sum += b_.weight_error.row(r, part).sum();
    });
    return sum;
  }

  // Step 5: what rounding the weights adds. Returns false if the weights have no relative bound.
  bool bound_weights(Index r) {
    const double sum_error = weight_errors(r);
    if (!(sum_error < kLargestSumError)) return false;

    const double growth = 1 / (1 - sum_error);
    const double operand = r_.weight_unit, underflow = r_.weight_underflow;
    const double *const p = f_.p[r], *const error = b_.weight_error[r],
                        *const squared = row_.squared_error.data();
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
    if (r_.fp8_unit > 0) round_to_fp8(r, growth);
    return b_.rounded_sum[r] < kLargestSumError;
  }

  // Step 5, for weights that go to FP8 as exp(score - running maximum). FP8 holds 1 and the factor on it, so
  // a weight errs by no more than it lies below 1.
  void round_to_fp8(Index r, double growth) {
    const Grid::Row highest = (f_.p.row(r) + b_.weight_error.row(r)) * growth + b_.weight_rounding.row(r);
    const bool has_key_scales = problem_.v_scale.rows() > 1;
    const Grid::Row depth =
        f_.max[r] - f_.scores.row(r) + row_.eta + (has_key_scales ? kInfinity : row_.eta.maxCoeff());
    const auto relative = (depth * (1 + depth)).min(r_.fp8_unit);
    auto rounding = b_.fp8_rounding.row(r);
    rounding = (relative * highest).max(highest.min(r_.fp8_underflow * highest.maxCoeff()));
    if (!r_.precision.fp8_row_sum) return;
    b_.weight_rounding.row(r) += rounding;
    b_.rounded_sum[r] += rounding.sum();
    const auto shares = rounding / highest.max(std::numeric_limits<double>::min());
    const auto moments = f_.p.row(r) + 2 * b_.weight_error.row(r) + row_.squared_error;
    b_.rounding_spread[r] += std::sqrt((shares.square() * moments).sum()) * growth * (1 + r_.weight_unit);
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

    const double of_logarithm = r_.logarithm_rounding(std::abs(f_.lse[r]) + b_.dot_error[r]);
    const double of_max = r_.precision.max ? r_.mesh * of_logarithm : 0;
    // FP8 leaves no room for a weight above 1.
    if (of_max > kLargestLogarithmError || (r_.fp8_unit > 0 && residue > r_.fp8_unit)) return false;
    if (r_.precision.fp16_pv && std::exp(residue) > largest_finite(DType::kFp16)) return false;

    const double rounded = (1 + r_.weight_unit + r_.fp8_unit + r_.exp_error) * std::exp(2 * of_max);
    const double ceiling = rounded * std::exp(2 * b_.dot_error[r] + (r_.precision.lse ? of_logarithm : 0));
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

  // Steps 6 and 7: the output and LSE. Coarse roundings take more matrix products, which others are spared.
  template <bool kCoarse>
  void bound_results(Index r) {
    const bool empty = block_.visible[r] == 0;
    const Summands terms = block_.terms(r);
    const DeclaredSums declared =
        kCoarse ? declared_sums(block_, r_, f_, b_.weight_error, r) : DeclaredSums();
    const double merges = empty ? 0 : 2 * r_.mesh * kStep * std::abs(f_.lse[r]);
    const double sum_error = b_.sum_error[r], rounded_sum = b_.rounded_sum[r];
    const double weight_spread = b_.weight_spread[r], rounding_spread = b_.rounding_spread[r];
    const double summing = r_.product(SumOf::kOut, terms) + std::expm1(merges);
    const double few_summing =
        std::min(summing, std::expm1(terms.count * kStep + r_.input + merges + declared.few_partials));
    const double floor =
        r_.product_floor(SumOf::kOut, {terms.count + 1, terms.blocks}, r_.renormalised) + declared.floor;
    const double dividing = std::expm1((terms.count + 3) * kStep + r_.renormalised * r_.unit +
                                       declared.row_sum + declared.last_factor);
    const double growth = 1 / (1 - rounded_sum);
    const double terms_per_rounding = 1 / r_.weight_unit + 1;

    const DType type = r_.type;
    const Index channels = f_.out.columns();
    const double *const out = f_.out[r], *const mean_square = b_.mean_square[r];
    const double* const rounded_values = b_.rounded_values[r];
    double *const bound = b_.out[r], *const channel_error = b_.channel_error[r];
#pragma omp simd
    for (Index c = 0; c < channels; ++c) {
      const double deviation = std::sqrt(std::max(mean_square[c] - out[c] * out[c], 0.0));
      double from_weights = weight_spread * deviation;
      if constexpr (kCoarse)
        from_weights =
            std::min(from_weights, (b_.erring_values[r][c] + sum_error * std::abs(out[c])) / (1 - sum_error));
      const double magnitude = std::abs(out[c]) + from_weights;
      // The row sum may come from the weights before or after they are rounded.
      const double if_sum_is_rounded = growth * std::min(rounded_values[c] + rounded_sum * magnitude,
                                                         rounding_spread * (deviation + from_weights));
      const double from_rounding = std::max(rounded_values[c], if_sum_is_rounded);
      double from_sums = summing * terms_per_rounding * rounded_values[c] + floor;
      if constexpr (kCoarse) {
        const double from_fp8 = has_fp8_values() ? b_.fp8_values[r][c] : 0;
        const double exact_terms = (b_.weighted_values[r][c] + b_.erring_values[r][c]) / (1 - sum_error);
        const double size = (exact_terms + rounded_values[c] + from_fp8) * (1 + declared.of_values);
        const double from_partials =
            std::min(summing * size, few_summing * size + declared.light_terms / (1 - sum_error));
        from_sums = growth * (from_fp8 + declared.of_values * size + from_partials) + floor;
      }
      const double from_division = dividing * (magnitude + from_rounding + from_sums);
      bound[c] = with_final_rounding(type, out[c], from_weights + from_rounding + from_sums + from_division);
      channel_error[c] = bound[c] - from_weights - from_rounding;
    }
    if (empty) return;

    const double log_sum = f_.lse[r] - f_.max[r];
    b_.lse_rounding[r] = -std::log1p(-rounded_sum);
    b_.lse[r] = -std::log1p(-sum_error) + b_.lse_rounding[r] + compound(terms.count, kStep) +
                declared.row_sum + 4 * kStep * (1 + log_sum) + 2 * kStep * std::abs(f_.max[r]) + merges;
    if (r_.precision.lse) b_.lse[r] += r_.logarithm_rounding(std::abs(f_.lse[r]) + b_.lse[r]);
  }

  const Block& block_;
  const AttentionProblem& problem_;
  const Roundings& r_;
  const Forward& f_;
  ForwardBounds& b_;
  const Index keys_;
  ForwardRow& row_;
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
