// Eight floats at a time, in the compiler's own vector types.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <initializer_list>

#include "kernels/cpu/elements.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace attncheck::kernels {

constexpr int64_t kLanes = 8;
using Lanes = float __attribute__((vector_size(32)));
using LaneBits = uint32_t __attribute__((vector_size(32)));
using LaneIntegers = int32_t __attribute__((vector_size(32)));
using LaneHalves = uint16_t __attribute__((vector_size(16)));

// Unlike memcpy, a store of these is known to change only floats.
using LooseLanes = float __attribute__((vector_size(32), aligned(4)));
inline Lanes load_lanes(const float* from) { return *reinterpret_cast<const LooseLanes*>(from); }
inline void store_lanes(float* to, Lanes lanes) { *reinterpret_cast<LooseLanes*>(to) = lanes; }

inline Lanes all_lanes(float value) { return Lanes{} + value; }
inline Lanes larger(Lanes a, Lanes b) { return a > b ? a : b; }
inline Lanes smaller(Lanes a, Lanes b) { return a < b ? a : b; }

inline float sum_of(Lanes x) { return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7])); }

// a * b + c, rounded once.
inline Lanes fused(Lanes a, Lanes b, Lanes c) {
#ifdef __FMA__
  return _mm256_fmadd_ps(a, b, c);
#else
  for (int64_t lane = 0; lane < kLanes; ++lane) c[lane] = std::fma(a[lane], b[lane], c[lane]);
  return c;
#endif
}

inline bool any_of(LaneIntegers truths) {
  const auto words = std::bit_cast<std::array<uint64_t, 4>>(truths);
  return (words[0] | words[1] | words[2] | words[3]) != 0;
}

// To two units in the last place, up to 88. A subnormal result is flushed to zero.
inline Lanes exp_of(Lanes x) {
  constexpr float kLowest = -87.33655F;
  constexpr float kShift = 0x1.8p23F + 127;  // rounds to a whole number, biased like an exponent
  const LaneIntegers vanishes = x < kLowest;
  // Some processors take a hundred cycles over a subnormal, even one that is dropped.
  x = std::bit_cast<Lanes>(std::bit_cast<LaneIntegers>(smaller(all_lanes(88), x)) & ~vanishes);
  const Lanes shifted = x * 1.44269504F + kShift;
  const Lanes whole = shifted - kShift;
  const Lanes r = (x - whole * 0.693145752F) - whole * 1.42860677e-6F;
  Lanes series = all_lanes(1.0F / 5040);
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
    series = series * r + term;
  return series * std::bit_cast<Lanes>(std::bit_cast<LaneIntegers>(std::bit_cast<LaneBits>(shifted) << 23) &
                                       ~vanishes);
}

inline Lanes tanh_of(Lanes x) {
  const Lanes size = larger(x, -x);
  const Lanes x2 = x * x;
  const Lanes near_zero =
      x + x * x2 * (-1.0F / 3 + x2 * (2.0F / 15 + x2 * (-17.0F / 315 + x2 * (62.0F / 2835))));
  const Lanes far = 1 - 2 / (exp_of(2 * smaller(size, all_lanes(20))) + 1);
  return size < 0.25F ? near_zero : x < 0 ? -far : far;
}

// The nearest BF16 values, ties to even. A NaN stays one if its last 16 bits are 0, as they are when it comes
// from BF16 or from arithmetic.
inline LaneBits nearest_bf16(Lanes x) {
  const auto bits = std::bit_cast<LaneBits>(x);
  return (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
}

inline LaneHalves narrowed(uint32_t dtype, Lanes x) {
  if (dtype == ATTNCHECK_BF16) {
    const auto is_nan = (std::bit_cast<LaneIntegers>(x) & INT32_MAX) > 0x7f800000;
    return __builtin_convertvector(is_nan ? LaneBits{} + 0x7fc0 : nearest_bf16(x) >> 16, LaneHalves);
  }
#ifdef __F16C__
  return std::bit_cast<LaneHalves>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  LaneHalves halves;
  for (int64_t lane = 0; lane < kLanes; ++lane) halves[lane] = to_fp16(x[lane]);
  return halves;
#endif
}

inline Lanes widened(uint32_t dtype, LaneHalves halves) {
#if defined(__F16C__) && defined(__AVX2__)
  const auto bits = std::bit_cast<__m128i>(halves);
  if (dtype == ATTNCHECK_FP16) return _mm256_cvtph_ps(bits);
  return std::bit_cast<Lanes>(std::bit_cast<LaneBits>(_mm256_cvtepu16_epi32(bits)) << 16);
#else
  Lanes x;
  for (int64_t lane = 0; lane < kLanes; ++lane)
    x[lane] = dtype == ATTNCHECK_FP16 ? from_fp16(halves[lane]) : from_bf16(halves[lane]);
  return x;
#endif
}

inline Lanes rounded(uint32_t dtype, Lanes x) {
  if (dtype == ATTNCHECK_BF16) return std::bit_cast<Lanes>(nearest_bf16(x));
  return dtype == ATTNCHECK_FP32 ? x : widened(dtype, narrowed(dtype, x));
}

}  // namespace attncheck::kernels
