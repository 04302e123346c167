// The values of 8-bit codes on the host.
#pragma once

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

}  // namespace attncheck::kernels
