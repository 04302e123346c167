// The formats of the tensors that kernels take and return.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <limits>
#include <span>

namespace attncheck {

// In the order of the plug-in header's bits.
enum class DType : uint8_t { kBf16, kFp16, kFp32, kInt32, kBool, kE4m3, kE5m2, kInt8, kInt64 };

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Float32 arithmetic may flush anything smaller than this to zero.
constexpr double kFlushLimit = 0x1p-126;

struct Format {
  DType type;
  const char* name;
  const char* safetensors_name;
  int64_t bytes;
  // Of the formats of real numbers. The errors are the largest of rounding to nearest.
  double unit_roundoff = 0;    // relative, of a normal number
  double underflow_error = 0;  // absolute, of a tiny one
  double largest_finite = 0;

  // A Tensor<float> holds such values, where indices and flags keep their own type.
  constexpr bool is_real() const { return largest_finite > 0; }
  constexpr bool is_quantised() const { return is_real() && bytes == 1; }
};

// FP16's subnormals are normal in float32, and survive a flush.
inline constexpr auto kFormats = std::to_array<Format>({
    {DType::kBf16, "bf16", "BF16", 2, 0x1p-8, kFlushLimit, 0x1.fep127},
    {DType::kFp16, "fp16", "F16", 2, 0x1p-11, 0x1p-25, 65504},
    {DType::kFp32, "fp32", "F32", 4, 0x1p-24, kFlushLimit, 0x1.fffffep127},
    {DType::kInt32, "int32", "I32", 4},
    {DType::kBool, "bool", "BOOL", 1},
    {DType::kE4m3, "e4m3", "F8_E4M3", 1, 0x1p-4, 0x1p-10, 448},
    {DType::kE5m2, "e5m2", "F8_E5M2", 1, 0x1p-3, 0x1p-17, 57344},
    {DType::kInt8, "int8", "I8", 1, 0, 0.5, 127},
    {DType::kInt64, "int64", "I64", 8},
});

static_assert(std::ranges::all_of(kFormats, [](const Format& format) {
  return &format == &kFormats[static_cast<size_t>(format.type)];
}));

constexpr const Format& format_of(DType type) { return kFormats[static_cast<size_t>(type)]; }
constexpr int64_t element_bytes(DType type) { return format_of(type).bytes; }
constexpr double unit_roundoff(DType type) { return format_of(type).unit_roundoff; }
constexpr double underflow_error(DType type) { return format_of(type).underflow_error; }
constexpr double largest_finite(DType type) { return format_of(type).largest_finite; }

// The largest error of rounding any number up to `magnitude`: half a unit in its last place.
inline double rounding_error(DType type, double magnitude) {
  if (!(magnitude <= largest_finite(type))) return kInfinity;
  constexpr uint64_t kExponentBits = 0x7ffULL << 52;
  const auto binade = std::bit_cast<double>(std::bit_cast<uint64_t>(magnitude) & kExponentBits);
  return std::max(binade * unit_roundoff(type), underflow_error(type));
}

// These take the formats of real numbers. They round to nearest, ties to even. The quantised ones saturate,
// and INT8 has its largest number in place of NaN.
float round_to(DType type, float value);
void round_in_place(DType type, std::span<float> values);

// To and from the type's own bytes, with `stride` elements from one value to the next.
void encode(DType type, std::span<const float> values, void* bytes, int64_t stride = 1);
void decode(DType type, const void* bytes, std::span<float> values, int64_t stride = 1);

}  // namespace attncheck
