// exp and tanh to a few units in float64's last place, without calls or branches, so that loops vectorise.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>

namespace attncheck {

// exp(x) = power * (1 + rest)
struct SplitExp {
  double power, rest;
};

// For x from -700 to 700.
inline SplitExp split_exp(double x) {
  // Adding this rounds to a whole number, which then stands in the low bits, biased like an exponent.
  constexpr double kShift = 0x1.8p52 + 1023;
  constexpr double kLn2Tail = 0x1.abc9e3b39803fp-56;  // what float64's ln 2 lacks
  const double shifted = std::fma(x, std::numbers::log2e, kShift);
  const double whole = shifted - kShift;
  const double r = std::fma(whole, -kLn2Tail, std::fma(whole, -std::numbers::ln2, x));

  // Taylor's series up to r^13, with odd and even terms apart for the sake of shorter chains.
  const double r2 = r * r;
  double odd = 1.0 / 6227020800;
  double even = 1.0 / 479001600;
  odd = std::fma(odd, r2, 1.0 / 39916800);
  even = std::fma(even, r2, 1.0 / 3628800);
  odd = std::fma(odd, r2, 1.0 / 362880);
  even = std::fma(even, r2, 1.0 / 40320);
  odd = std::fma(odd, r2, 1.0 / 5040);
  even = std::fma(even, r2, 1.0 / 720);
  odd = std::fma(odd, r2, 1.0 / 120);
  even = std::fma(even, r2, 1.0 / 24);
  odd = std::fma(odd, r2, 1.0 / 6);
  even = std::fma(even, r2, 1.0 / 2);
  return {std::bit_cast<double>(std::bit_cast<uint64_t>(shifted) << 52),
          std::fma(std::fma(odd, r, even), r2, r)};
}

inline double inline_exp(double x) {
  const SplitExp e = split_exp(x);
  return std::fma(e.power, e.rest, e.power);
}

inline double inline_tanh(double x) {
  const SplitExp e = split_exp(-2 * std::min(std::abs(x), 40.0));
  const double minus_one = std::fma(e.power, e.rest, e.power - 1);
  return std::copysign(minus_one / (2 + minus_one), x);
}

}  // namespace attncheck
