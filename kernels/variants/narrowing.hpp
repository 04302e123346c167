// Ways to drop bits that several variants and planted faults share.
#pragma once

#include <span>

#include "kernels/cpu/elements.hpp"

namespace attncheck::kernels {

inline void round_each(uint32_t dtype, std::span<float> values) {
  for (float& value : values) value = rounded(dtype, value);
}

// TF32 keeps 11 significant bits. Its conversion instruction rounds ties away from zero.
inline float truncated_to_tf32(float value) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(value) & ~0x1fffU);
}

inline float rounded_to_tf32(float value) {
  if (!std::isfinite(value)) return value;
  return truncated_to_tf32(std::bit_cast<float>(std::bit_cast<uint32_t>(value) + 0x1000U));
}

}  // namespace attncheck::kernels
