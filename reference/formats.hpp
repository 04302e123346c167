// The three floating-point formats that kernels take and return.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <span>

namespace attncheck {

enum class DType : uint8_t { kBf16, kFp16, kFp32 };

constexpr int64_t element_bytes(DType type) { return type == DType::kFp32 ? 4 : 2; }

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// The largest relative error of rounding a normal number to nearest.
constexpr double unit_roundoff(DType type) {
  return type == DType::kBf16 ? 0x1p-8 : type == DType::kFp16 ? 0x1p-11 : 0x1p-24;
}

constexpr double largest_finite(DType type) {
  return type == DType::kBf16 ? 0x1.fep127 : type == DType::kFp16 ? 65504.0 : 0x1.fffffep127;
}

// Float32 arithmetic may flush anything smaller than this to zero.
constexpr double kFlushLimit = 0x1p-126;

// The largest absolute error of rounding a tiny number. FP16's subnormals are normal in float32, and survive.
constexpr double underflow_error(DType type) { return type == DType::kFp16 ? 0x1p-25 : kFlushLimit; }

// The largest error of rounding any number up to `magnitude`: half a unit in its last place.
inline double rounding_error(DType type, double magnitude) {
  if (!(magnitude <= largest_finite(type))) return kInfinity;
  constexpr uint64_t kExponentBits = 0x7ffULL << 52;
  const auto binade = std::bit_cast<double>(std::bit_cast<uint64_t>(magnitude) & kExponentBits);
  return std::max(binade * unit_roundoff(type), underflow_error(type));
}

// Rounds to nearest, ties to even.
float round_to(DType type, float value);
void round_in_place(DType type, std::span<float> values);

// To and from the type's own bytes, with `stride` elements from one value to the next.
void encode(DType type, std::span<const float> values, void* bytes, int64_t stride = 1);
void decode(DType type, const void* bytes, std::span<float> values, int64_t stride = 1);

}  // namespace attncheck
