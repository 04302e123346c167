#include "reference/probable_sums.hpp"

#include "reference/bounds.hpp"

namespace attncheck {
namespace {

using Row = Grid::Row;

// A row this near its exact values needs no closer look. The figure decides what is fast, and not what fails.
constexpr double kUsualDeviations = kDeviations / 2;

// A group is one unit in the last place wide. Float32's are too fine to count, and its noise too small to
// matter.
int group_bits(const Roundings& r) { return std::min(10, -1 - std::ilogb(std::max(r.unit, r.fp8_unit))); }

auto operand_row(const Factor& operand, size_t n) {
  return Eigen::Array<float, 1, Eigen::Dynamic>::Map(operand.row(static_cast<Index>(n)), operand.columns)
      .cast<double>();
}

// A running sum. No sum of consecutive terms is larger than its range.
class RunningSum {
 public:
  explicit RunningSum(Index channels) : sum_(Row::Zero(channels)), lowest_(sum_), highest_(sum_) {}

  void add(double factor, const float* row) {
#pragma omp simd
    for (Index c = 0; c < sum_.size(); ++c) {
      sum_[c] += factor * row[c];
      lowest_[c] = std::min(lowest_[c], sum_[c]);
      highest_[c] = std::max(highest_[c], sum_[c]);
    }
  }

  auto range() const { return highest_ - lowest_; }
  void restart() { lowest_ = highest_ = sum_.setZero(); }

 private:
  Row sum_, lowest_, highest_;
};

}  // namespace

ProbableSums::ProbableSums(const Roundings& roundings) : r_(roundings), group_shift_(32 - group_bits(r_)) {}

// Step 13: the bits of a number's fraction, which alone decide how it rounds. Subnormals are spaced as the
// smallest normal numbers are.
uint32_t ProbableSums::phase(double number) const {
  const double magnitude = std::abs(number), smallest_normal = r_.underflow / r_.unit;
  const double normal = magnitude < smallest_normal ? magnitude + smallest_normal : magnitude;
  return static_cast<uint32_t>(std::bit_cast<uint64_t>(normal) >> 20);
}

// A group's range is at most the larger of its positive and its negative terms' sums, which needs no sorting.
Noise ProbableSums::noise_of(const Row& p, const Row& noise) {
  const double worst = noise.abs().sum();
  if (static_cast<double>(3 * p.size()) <= kDeviations * kDeviations) return {worst, worst * worst};
  group_sums_.setZero(2, Index{1} << group_bits(r_));
  for (Index n = 0; n < p.size(); ++n)
    group_sums_(noise[n] < 0 ? 0 : 1, phase(p[n]) >> group_shift_) += std::abs(noise[n]);
  return {worst, group_sums_.colwise().maxCoeff().square().sum()};
}

// Step 14: the sum, over the groups of terms whose `number` rounds alike, of the square of a group's largest
// error.
Row ProbableSums::grouped_squares(const Factor& operand, double Term::*number, double Term::*noise) {
  order_.clear();
  for (size_t n = 0; n < terms_.size(); ++n) {
    if (terms_[n].*noise != 0) order_.push_back(uint64_t{phase(terms_[n].*number)} << 32 | n);
  }
  std::ranges::sort(order_);
  const auto group_at = [&](size_t at) { return order_[at] >> (32 + group_shift_); };

  Row together = Row::Zero(operand.columns), apart = together;
  RunningSum group(operand.columns);
  for (size_t at = 0; at < order_.size(); ++at) {
    const auto n = static_cast<uint32_t>(order_[at]);
    const double size = terms_[n].*noise;
    apart += (size * operand_row(operand, n)).square();
    group.add(size, operand.row(n));
    if (at + 1 < order_.size() && group_at(at + 1) == group_at(at)) continue;
    together += group.range().square();
    group.restart();
  }
  return together.max(apart);
}

// Step 15: the most that the kernel's running sum holds, whether it takes the heads in turn or together.
Row ProbableSums::excursion(const Factor& operand, Index head_rows) const {
  Row total = Row::Zero(operand.columns);
  RunningSum head(operand.columns);
  const Index count = std::ssize(terms_);
  for (Index n = 0; n < count; ++n) {
    head.add(terms_[n].value, operand.row(n));
    if (n + 1 < count && operand.rows[n + 1] / head_rows == operand.rows[n] / head_rows) continue;
    total += head.range();
    head.restart();
  }
  return total;
}

// Step 16.
Row ProbableSums::probable_error(const Sum& sum, const Factor& operand, Index head_rows) {
  const Row squares = grouped_squares(operand, &Term::p, &Term::p_noise) +
                      grouped_squares(operand, &Term::value, &Term::value_noise);
  Row drift = Row::Zero(operand.columns), shared = drift;
  for (size_t n = 0; n < terms_.size(); ++n) {
    drift += terms_[n].drift * operand_row(operand, n).abs();
    shared += terms_[n].shared * operand_row(operand, n);
  }
  const Row of_terms = kDeviations * (squares / 3).sqrt() + drift + shared.abs() +
                       sum.relative * Row::Map(sum.result.exact, operand.columns).abs() + sum.floor;
  const double summing = std::expm1(sum.steps * kStepBias + sum.roundings * r_.unit);
  return of_terms + summing * (excursion(operand, head_rows) + of_terms);
}

// Whether the kernel's row is within both its present bounds and these errors.
bool ProbableSums::fits(const ResultRow& result, const Row& error) const {
  for (Index c = 0; c < error.size(); ++c) {
    const double bound = std::min(result.bound[c], with_final_rounding(r_.type, result.exact[c], error[c]));
    if (result.bound[c] != kInfinity && !(std::abs(result.got[c] - result.exact[c]) <= bound)) return false;
  }
  return true;
}

// Where a step can overflow, no rounding error says anything.
void ProbableSums::narrow_to(const ResultRow& result, const Row& error) const {
  for (Index c = 0; c < error.size(); ++c) {
    if (result.bound[c] == kInfinity) continue;
    result.bound[c] = std::min(result.bound[c], with_final_rounding(r_.type, result.exact[c], error[c]));
  }
}

// Step 16 sorts each row's terms. So all rows are first held against what they would err by if every error
// were independent, which two matrix products give.
void ProbableSums::narrow(const Factor& operand, Index head_rows, Index count, const Describe& describe) {
  const Index terms = std::ssize(operand.rows), channels = operand.columns;
  terms_.resize(operand.rows.size());
  squares_.reshape(count, terms);
  shares_.reshape(count, terms);
  std::vector<Sum> sums;
  const auto summing = [&](const Sum& sum) {
    return sum.steps * kStepBias + kUsualDeviations * std::sqrt(sum.roundings / 3) * r_.unit;
  };
  bool has_shared = false;
  for (Index r = 0; r < count; ++r) {
    sums.push_back(describe(r, terms_));
    const double per_value = 3 * std::pow(summing(sums.back()) / kUsualDeviations, 2);
    for (Index n = 0; n < terms; ++n) {
      const Term& t = terms_[n];
      squares_[r][n] = t.p_noise * t.p_noise + t.value_noise * t.value_noise + t.drift * t.drift +
                       per_value * t.value * t.value;
      shares_[r][n] = t.shared;
      has_shared |= t.shared != 0;
    }
  }
  multiply(independent_squares_, squares_, operand.square());
  if (has_shared) multiply(shared_errors_, shares_, operand);

  for (Index r = 0; r < count; ++r) {
    const Sum& sum = sums[r];
    if (sum.result.got == nullptr) continue;
    Row usual = kUsualDeviations * (independent_squares_.row(r) / 3).sqrt() +
                (sum.relative + summing(sum)) * Row::Map(sum.result.exact, channels).abs() + sum.floor;
    if (has_shared) usual += shared_errors_.row(r).abs();
    if (fits(sum.result, usual)) {
      narrow_to(sum.result, usual);
    } else if (sum.described && fits(sum.result, Row::Constant(channels, kInfinity))) {
      describe(r, terms_);
      narrow_to(sum.result, probable_error(sum, operand, head_rows));
    }
  }
}

}  // namespace attncheck
