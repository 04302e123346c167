// Reading, writing and rounding single elements on the host.
#pragma once

#include <attncheck/plugin.h>

#include <bit>
#include <cmath>
#include <cstdint>

namespace attncheck::kernels {

inline uint16_t to_bf16(float value) {
  if (std::isnan(value)) return 0x7fc0;
  const auto bits = std::bit_cast<uint32_t>(value);
  return static_cast<uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

inline float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline uint16_t to_fp16(float value) {
  const auto sign = static_cast<uint16_t>(std::signbit(value) ? 0x8000 : 0);
  const float size = std::abs(value);
  if (std::isnan(value)) return 0x7e00;
  if (size >= 65520.0F) return sign | 0x7c00;
  // Adding 0.5 rounds to a multiple of 2^-24, the spacing of FP16's subnormals.
  if (size < 0x1p-14F) return sign | static_cast<uint16_t>(std::bit_cast<uint32_t>(size + 0.5F));
  const uint32_t bits = std::bit_cast<uint32_t>(size) - ((127U - 15U) << 23);
  return sign | static_cast<uint16_t>((bits + 0xfff + ((bits >> 13) & 1)) >> 13);
}

inline float from_fp16(uint16_t bits) {
  const uint32_t size = bits & 0x7fffU;
  const uint32_t exponent = size >= 0x7c00 ? 255U - 31U : 127U - 15U;
  const float value = size < 0x400 ? static_cast<float>(size) * 0x1p-24F
                                   : std::bit_cast<float>((size << 13) + (exponent << 23));
  return (bits & 0x8000) != 0 ? -value : value;
}

// To the nearest value of a floating-point type, ties to even.
inline float rounded(uint32_t dtype, float value) {
  if (dtype == ATTNCHECK_BF16) return from_bf16(to_bf16(value));
  return dtype == ATTNCHECK_FP16 ? from_fp16(to_fp16(value)) : value;
}

inline float load_element(const attncheck_tensor& tensor, int64_t offset) {
  if (tensor.dtype == ATTNCHECK_FP32) return static_cast<const float*>(tensor.data)[offset];
  const uint16_t bits = static_cast<const uint16_t*>(tensor.data)[offset];
  return tensor.dtype == ATTNCHECK_BF16 ? from_bf16(bits) : from_fp16(bits);
}

inline void store_element(const attncheck_tensor& tensor, int64_t offset, float value) {
  if (tensor.dtype == ATTNCHECK_FP32) {
    static_cast<float*>(tensor.data)[offset] = value;
  } else {
    static_cast<uint16_t*>(tensor.data)[offset] =
        tensor.dtype == ATTNCHECK_BF16 ? to_bf16(value) : to_fp16(value);
  }
}

// Entry n of a dense int32 tensor.
inline int32_t integer_at(const attncheck_tensor& tensor, int64_t n) {
  return static_cast<const int32_t*>(tensor.data)[n];
}

// Where row i of head h in batch b starts. An axis of size 1 is broadcast.
inline int64_t row_start(const attncheck_tensor& tensor, int64_t b, int64_t h, int64_t i) {
  return (tensor.shape[0] == 1 ? 0 : b * tensor.stride[0]) +
         (tensor.shape[1] == 1 ? 0 : h * tensor.stride[1]) + i * tensor.stride[2];
}

}  // namespace attncheck::kernels
