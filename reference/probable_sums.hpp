// How far a long sum errs, but for a tiny chance, when its terms are rounded independently unless they are
// alike. Steps 13 to 16 of docs/error-bound.md.
#pragma once

#include <functional>

#include "reference/products.hpp"
#include "reference/roundings.hpp"

namespace attncheck {

// A sum of independent roundings passes this many standard deviations with a chance of 2 exp(-z^2 / 2)
// = 2.5e-14.
constexpr double kDeviations = 8;

// What a float32 step can bias a long sum by: rounding to nearest errs by at most this, and truncating on
// average.
constexpr double kStepBias = kStep / 2;

// One term of a sum of `value` times a row of an operand. Its errors, too, are for each unit of that row.
struct Term {
  double value;
  double p;        // the weight that it is built from
  double p_noise;  // the most that roundings add which are alike for equal weights, with the value's sign
  double value_noise = 0;  // likewise, for equal values
  double drift;            // the most that the errors add which need not be independent
  double shared = 0;       // an error that all terms have in this proportion, or none has
};

// One row of a result: the kernel's, the exact one, and its bounds. Without the kernel's there is nothing to
// do.
struct ResultRow {
  const float* got = nullptr;
  const double* exact = nullptr;
  double* bound = nullptr;
};

// What one row of a result errs by, besides its terms' own errors.
struct Sum {
  ResultRow result;
  double relative;   // the error of a factor that all terms share
  double steps;      // float32 operations on the running sum
  double roundings;  // of the running sum, to the input type
  double floor;      // what underflow adds
  bool described;    // false if some term can err by more than it says
};

// The error of a sum of numbers.
struct Noise {
  double worst = 0;
  double squares = 0;  // the sum of the squares of its independent parts' largest errors

  double probable() const { return std::min(worst, kDeviations * std::sqrt(squares / 3)); }
};

class ProbableSums {
 public:
  explicit ProbableSums(const Roundings& roundings);

  // Of the sum over n of noise[n], each times the relative rounding error, from -1 to 1, of p[n].
  Noise noise_of(const Grid::Row& p, const Grid::Row& noise);

  // Returns sum r, and fills in a term for each row of the operand.
  using Describe = std::function<Sum(Index r, std::span<Term> terms)>;

  // Narrows the bounds of `count` sums over `operand`, whose rows are in heads of `head_rows`.
  void narrow(const Factor& operand, Index head_rows, Index count, const Describe& describe);

 private:
  uint32_t phase(double number) const;
  Grid::Row grouped_squares(const Factor& operand, double Term::*number, double Term::*noise);
  Grid::Row excursion(const Factor& operand, Index head_rows) const;
  Grid::Row probable_error(const Sum& sum, const Factor& operand, Index head_rows);
  bool fits(const ResultRow& result, const Grid::Row& error) const;
  void narrow_to(const ResultRow& result, const Grid::Row& error) const;

  const Roundings& r_;
  const int group_shift_;  // from a phase to its group
  std::vector<Term> terms_;
  Grid squares_, shares_, independent_squares_, shared_errors_;
  std::vector<uint64_t> order_;
  Eigen::Array2Xd group_sums_;
};

}  // namespace attncheck
