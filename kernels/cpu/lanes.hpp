// Eight floats at a time, in the compiler's own vector types.
#pragma once

#include <attncheck/plugin.h>

#include <bit>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <limits>

namespace attncheck::kernels {

constexpr int64_t kLanes = 8;
using Lanes = float __attribute__((vector_size(32)));
using LaneBits = uint32_t __attribute__((vector_size(32)));

inline Lanes load_lanes(const float* from) {
  Lanes lanes;
  std::memcpy(&lanes, from, sizeof lanes);
  return lanes;
}

inline void store_lanes(float* to, Lanes lanes) { std::memcpy(to, &lanes, sizeof lanes); }
inline Lanes all_lanes(float value) { return Lanes{} + value; }
inline Lanes larger(Lanes a, Lanes b) { return a > b ? a : b; }
inline Lanes smaller(Lanes a, Lanes b) { return a < b ? a : b; }

inline float sum_of(Lanes x) { return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7])); }

// Lane n is the sum of parts[n].
inline Lanes sums_of(const Lanes (&parts)[kLanes]) {
  const auto pairs = [](Lanes a, Lanes b) {
    return Lanes{a[0], a[2], b[0], b[2], a[4], a[6], b[4], b[6]} +
           Lanes{a[1], a[3], b[1], b[3], a[5], a[7], b[5], b[7]};
  };
  const Lanes a = pairs(pairs(parts[0], parts[1]), pairs(parts[2], parts[3]));
  const Lanes b = pairs(pairs(parts[4], parts[5]), pairs(parts[6], parts[7]));
  return Lanes{a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]} +
         Lanes{a[4], a[5], a[6], a[7], b[4], b[5], b[6], b[7]};
}

// To two units in the last place. A subnormal result is flushed to zero.
inline Lanes exp_of(Lanes x) {
  constexpr float kLowest = -87.33655F;
  constexpr float kShift = 0x1.8p23F + 127;  // rounds to a whole number, biased like an exponent
  const Lanes clamped = smaller(larger(x, all_lanes(kLowest)), all_lanes(88));
  const Lanes shifted = clamped * 1.44269504F + kShift;
  const Lanes whole = shifted - kShift;
  const Lanes r = (clamped - whole * 0.693145752F) - whole * 1.42860677e-6F;
  Lanes series = all_lanes(1.0F / 5040);
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
    series = series * r + term;
  return x < kLowest ? Lanes{} : series * std::bit_cast<Lanes>(std::bit_cast<LaneBits>(shifted) << 23);
}

inline Lanes tanh_of(Lanes x) {
  const Lanes size = larger(x, -x);
  const Lanes x2 = x * x;
  const Lanes near_zero =
      x + x * x2 * (-1.0F / 3 + x2 * (2.0F / 15 + x2 * (-17.0F / 315 + x2 * (62.0F / 2835))));
  const Lanes far = 1 - 2 / (exp_of(2 * smaller(size, all_lanes(20))) + 1);
  return size < 0.25F ? near_zero : x < 0 ? -far : far;
}

// Numbers other than NaN, to the nearest value of a floating-point type, ties to even.
inline Lanes rounded(uint32_t dtype, Lanes x) {
  if (dtype == ATTNCHECK_FP32) return x;
  const auto bits = std::bit_cast<LaneBits>(x);
  if (dtype == ATTNCHECK_BF16) return std::bit_cast<Lanes>((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
  // Adding a number 2^13 times as large leaves FP16's 11 bits, and at least 0.5 leaves its subnormals' fewer.
  const auto size = std::bit_cast<Lanes>(bits & 0x7fffffff);
  const Lanes large = larger(std::bit_cast<Lanes>(bits & 0x7f800000) * 0x1p13F, all_lanes(0.5F));
  const Lanes near =
      size < 65520 ? (size + large) - large : all_lanes(std::numeric_limits<float>::infinity());
  return std::bit_cast<Lanes>(std::bit_cast<LaneBits>(near) | (bits & 0x80000000));
}

}  // namespace attncheck::kernels
