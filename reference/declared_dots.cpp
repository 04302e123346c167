#include "reference/declared_dots.hpp"

namespace attncheck {
namespace {

// A positive number, and the range in which a kernel may hold it.
struct Held {
  double exact = 1, low = exact, high = exact;

  Held operator*(const Held& other) const {
    return {exact * other.exact, low * other.low, high * other.high};
  }
  double relative_error() const { return std::max(high / exact - 1, 1 - low / exact); }
};

// Follows one product through each place where a kernel may apply the scale, with or without log2(e).
class SingleProduct {
 public:
  SingleProduct(const Roundings& roundings, double q, double k) : r_(roundings), q_{q}, k_{k} {}

  double largest_error() const {
    const bool on_q = r_.precision.q_scaled, on_k = r_.precision.k_scaled;
    const double scale = r_.scale;
    double largest = 0;
    for (const double base : {1.0, std::numbers::log2e}) {
      const auto consider = [&](bool allowed, double q_factor, double k_factor) {
        if (allowed) largest = std::max(largest, error_with(q_factor, k_factor, scale * base));
      };
      consider(true, 1, 1);
      for (const double factor : {scale, scale * base}) {
        consider(on_q, factor, 1);
        consider(on_k, 1, factor);
      }
      consider(on_q && on_k, std::sqrt(scale), std::sqrt(scale));
      consider(on_q && on_k, scale, base);
      consider(on_q && on_k, base, scale);
    }
    return largest;
  }

 private:
  double rounded(double value) const { return round_to(r_.type, static_cast<float>(value)); }

  // Rounding keeps numbers in their order. The float32 steps before it may tip a tie either way.
  Held perhaps_rounded(const Held& x) const {
    return {x.exact, std::min(x.low, rounded(x.low * (1 - 4 * kStep))),
            std::max(x.high, rounded(x.high * (1 + 4 * kStep)))};
  }

  // In the input type. Some frameworks round the factor, or the divisor, first.
  Held times(const Held& x, double factor) const {
    const auto [low, high] = std::minmax({factor, rounded(factor), 1 / rounded(1 / factor)});
    return perhaps_rounded(x * Held{factor, low, high});
  }

  double error_with(double q_factor, double k_factor, double whole_factor) const {
    Held dot = times(q_, q_factor) * times(k_, k_factor);
    if (r_.precision.products || r_.precision.scores) dot = perhaps_rounded(dot);
    if (r_.precision.scores) dot = times(dot, whole_factor / (q_factor * k_factor));
    return dot.relative_error();
  }

  const Roundings& r_;
  Held q_, k_;
};

// The rounded Q is known, so its error meets K with its signs.
void round_q_to_fp8(const Block& block, Grid& q_magnitude, OperandErrors& errors) {
  const DType fp8 = block.problem.kv_dtype.value_or(DType::kE4m3);
  for (Index r = 0; r < block.row_count(); ++r) {
    const float* const q = block.q().row(r);
    for (Index c = 0; c < q_magnitude.columns(); ++c) {
      const double rounded = round_to(fp8, q[c]);
      errors.of_q[r][c] = rounded - q[c];
      q_magnitude[r][c] = std::max(q_magnitude[r][c], std::abs(rounded));
    }
    errors.exact[r] = (errors.of_q.row(r) == 0).all();
  }
  multiply_transposed(errors.of_dots, errors.of_q, block.k());
  for (Index r = 0; r < block.row_count(); ++r) errors.of_dots.row(r) = errors.of_dots.row(r).abs();
}

// Half a step of INT8, whose largest code stands for the largest magnitude. Zeros and that one are exact.
double int8_error(const Magnitudes& magnitudes) {
  return magnitudes.are_equal ? 0 : magnitudes.largest * 0.5 / largest_finite(DType::kInt8);
}

void centre_and_quantise(const Block& block, const Roundings& roundings, const Grid& q_magnitude,
                         OperandErrors& errors) {
  const KvHead& head = block.head;
  const bool int8 = roundings.precision.int8_qk;
  const double mean = roundings.precision.k_centred ? head.k_mean.maxCoeff() : 0;
  const Magnitudes centred{(head.k_magnitudes.largest + mean) * (1 + roundings.unit), false};
  const double of_q = int8 ? int8_error(block.q_magnitudes) : 0;
  const double of_k = int8 ? int8_error(mean > 0 ? centred : head.k_magnitudes) : 0;
  // K - mean is rounded, and so is the q.mean that LSE gets back.
  const double centring = mean > 0 ? roundings.unit : 0, lost = mean > 0 ? roundings.underflow : 0;

  for (Index r = 0; r < block.row_count(); ++r)
    errors.of_q.row(r) = q_magnitude.row(r).min(of_q) * (1 + centring) + centring * q_magnitude.row(r);
  multiply_transposed(errors.of_dots, errors.of_q, block.k().abs());
  for (Index r = 0; r < block.row_count(); ++r) {
    const auto q = q_magnitude.row(r);
    const auto q_error = errors.of_q.row(r);
    errors.of_dots.row(r) += (of_k + lost) * (q + q_error).sum();
    errors.exact[r] = of_q == 0 && of_k == 0 && mean == 0;
    if (mean == 0) continue;
    errors.shift[r] = (q * head.k_mean).sum();
    errors.of_dots.row(r) += (q_error * head.k_mean).sum() + centring * errors.shift[r];
  }
}

}  // namespace

void bound_operands(const Block& block, const Roundings& roundings, Grid& q_magnitude,
                    OperandErrors& errors) {
  errors.of_q.reshape(block.row_count(), q_magnitude.columns());
  errors.shift.setZero(block.row_count());
  errors.exact.resize(block.row_count());
  if (roundings.precision.q_fp8) {
    round_q_to_fp8(block, q_magnitude, errors);
  } else {
    centre_and_quantise(block, roundings, q_magnitude, errors);
  }
}

std::optional<double> error_of_single_products(const Block& block, const Roundings& roundings, Index r) {
  const std::span q(block.q().row(r), static_cast<size_t>(block.problem.q.columns()));
  const auto channel = std::ranges::find_if(q, [](float value) { return value != 0; });
  if (channel == q.end() || std::any_of(channel + 1, q.end(), [](float value) { return value != 0; }))
    return std::nullopt;

  const float* const keys = block.head.k + (channel - q.begin());
  const uint8_t* const seen = block.seen(r);
  float magnitude = 0;
  for (const Index key : block.real_keys()) {
    const float own = seen[key] != 0 ? std::abs(keys[key * std::ssize(q)]) : 0;
    if (own != 0 && magnitude != 0 && own != magnitude) return std::nullopt;
    magnitude = std::max(magnitude, own);
  }
  if (magnitude == 0 || roundings.scale == 0) return 0;
  const double error = SingleProduct(roundings, std::abs(*channel), magnitude).largest_error();
  // Beyond the type's range the usual terms say more.
  return error < 8 * roundings.unit ? std::optional(error) : std::nullopt;
}

}  // namespace attncheck
