// 8-bit codes and their values, on the host.
#pragma once

#include <algorithm>
#include <limits>

#include "kernels/cpu/elements.hpp"

namespace attncheck::kernels {

// E5M2 is the upper half of FP16.
inline float from_e5m2(uint8_t code) { return from_fp16(static_cast<uint16_t>(code << 8)); }

// One bit further down, E4M3 is an FP16 whose exponent is 8 too low. Its only special code is NaN.
inline float from_e4m3(uint8_t code) {
  if ((code & 0x7f) == 0x7f) return std::numeric_limits<float>::quiet_NaN();
  return 256 * from_fp16(static_cast<uint16_t>((code & 0x80) << 8 | (code & 0x7f) << 7));
}

inline float from_code(uint32_t dtype, uint8_t code) {
  if (dtype == ATTNCHECK_INT8) return static_cast<int8_t>(code);
  return dtype == ATTNCHECK_E4M3 ? from_e4m3(code) : from_e5m2(code);
}

// To the nearest value with the precision of an FP8 type, ties to even. Nothing overflows.
inline float rounded_to_fp8(uint32_t dtype, float value) {
  if (!std::isfinite(value)) return value;
  const bool is_e4m3 = dtype == ATTNCHECK_E4M3;
  const int exponent = std::ilogb(std::max(std::abs(value), is_e4m3 ? 0x1p-6F : 0x1p-14F));
  const float unit = std::ldexp(1.0F, exponent - (is_e4m3 ? 3 : 2));
  return std::nearbyint(value / unit) * unit;
}

// The nearest code of a finite value, which saturates.
inline uint8_t to_code(uint32_t dtype, float value) {
  if (dtype == ATTNCHECK_INT8) return static_cast<uint8_t>(std::lrint(std::clamp(value, -128.0F, 127.0F)));
  if (dtype == ATTNCHECK_E5M2)
    return static_cast<uint8_t>(to_fp16(rounded_to_fp8(dtype, std::clamp(value, -57344.0F, 57344.0F))) >> 8);
  const uint16_t bits = to_fp16(rounded_to_fp8(dtype, std::clamp(value, -448.0F, 448.0F)) / 256);
  return static_cast<uint8_t>((bits >> 8 & 0x80) | (bits >> 7 & 0x7f));
}

}  // namespace attncheck::kernels
