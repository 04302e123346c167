#include "reference/formats.hpp"

#include <Eigen/Core>
#include <cmath>

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace attncheck {
namespace {

static_assert(std::ranges::count_if(kFormats, &Format::is_real) == 6,
              "a new format needs its conversions here");

constexpr int64_t kStretch = 512;

// Without branches, so that loops vectorise.
uint32_t bf16_bits(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t quiet_nan = (bits & 0x80000000) | 0x7fc00000;
  return (value != value ? quiet_nan : bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
}

uint16_t to_bf16(float value) { return static_cast<uint16_t>(bf16_bits(value) >> 16); }

float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

void encode_halves(DType type, const float* values, uint16_t* bits, int64_t count) {
  int64_t n = 0;
  if (type == DType::kBf16) {
    for (; n < count; ++n) bits[n] = to_bf16(values[n]);
  }
#ifdef __F16C__
  for (; n + 8 <= count; n += 8) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(bits + n),
                     _mm256_cvtps_ph(_mm256_loadu_ps(values + n), _MM_FROUND_TO_NEAREST_INT));
  }
#endif
  for (; n < count; ++n) bits[n] = Eigen::numext::bit_cast<uint16_t>(Eigen::half(values[n]));
}

void decode_halves(DType type, const uint16_t* bits, float* values, int64_t count) {
  int64_t n = 0;
  if (type == DType::kBf16) {
    for (; n < count; ++n) values[n] = from_bf16(bits[n]);
  }
#ifdef __F16C__
  for (; n + 8 <= count; n += 8)
    _mm256_storeu_ps(values + n,
                     _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bits + n))));
#endif
  for (; n < count; ++n) values[n] = static_cast<float>(Eigen::numext::bit_cast<Eigen::half>(bits[n]));
}

int fraction_bits(DType fp8) { return fp8 == DType::kE4m3 ? 3 : 2; }

// Scaled by this, an FP8 number has the same exponent field in float32, subnormals included.
float fp8_to_float32_exponent(DType fp8) { return fp8 == DType::kE4m3 ? 0x1p-120F : 0x1p-112F; }

// Without branches too.
class ByteFormat {
 public:
  explicit ByteFormat(DType type)
      : is_integer_(type == DType::kInt8),
        shift_(10 - fraction_bits(type)),
        largest_(static_cast<float>(largest_finite(type))),
        relative_step_(static_cast<float>(2 * unit_roundoff(type))),
        least_step_(static_cast<float>(2 * underflow_error(type))),
        to_half_exponent_(fp8_to_float32_exponent(type) * 0x1p112F) {}

  float rounded(float value) const {
    const float magnitude = std::min(largest_, std::abs(value));
    const auto binade = std::bit_cast<float>(std::bit_cast<uint32_t>(magnitude) & 0x7f800000);
    // In a sum with this, the last place is the format's step.
    const float large = 0x1p23F * std::max(binade * relative_step_, least_step_);
    const float nearest = std::copysign(magnitude + large - large, value);
    return value == value ? nearest : is_integer_ ? largest_ : value;
  }

  // Of up to kStretch values, with one code in each element of `codes`.
  void encode(const float* values, uint16_t* codes, int64_t count) const {
    if (is_integer_) {
      for (int64_t n = 0; n < count; ++n)
        codes[n] = static_cast<uint16_t>(static_cast<int32_t>(rounded(values[n])));
      return;
    }
    float scaled[kStretch];
    for (int64_t n = 0; n < count; ++n) scaled[n] = rounded(values[n]) * to_half_exponent_;
    encode_halves(DType::kFp16, scaled, codes, count);
    for (int64_t n = 0; n < count; ++n) {
      const int magnitude = codes[n] & 0x7fff;
      codes[n] =
          static_cast<uint16_t>(magnitude > 0x7c00 ? 0x7f : (codes[n] >> 8 & 0x80) | magnitude >> shift_);
    }
  }

 private:
  bool is_integer_;
  int shift_;
  float largest_, relative_step_, least_step_;
  float to_half_exponent_;  // scaled by this, a code has the same exponent field in FP16
};

float from_byte(DType type, uint8_t bits) {
  if (type == DType::kInt8) return static_cast<int8_t>(bits);
  const uint32_t magnitude = bits & 0x7fU;
  float value = std::bit_cast<float>(magnitude << (23 - fraction_bits(type))) / fp8_to_float32_exponent(type);
  if (value > largest_finite(type)) value = type == DType::kE5m2 && magnitude == 0x7c ? INFINITY : NAN;
  return bits == magnitude ? value : -value;
}

template <class From, class To>
void spread(const From* __restrict from, int64_t count, To* __restrict to, int64_t stride) {
  if (stride == 1) {  // which vectorises
    for (int64_t n = 0; n < count; ++n) to[n] = static_cast<To>(from[n]);
  } else {
    for (int64_t n = 0; n < count; ++n) to[n * stride] = static_cast<To>(from[n]);
  }
}

// Calls use(first, count, room) on stretches of `size` values, with room for a stretch in 16 bits.
template <class Use>
void through_buffer(size_t size, const Use& use) {
  uint16_t room[kStretch];
  for (int64_t first = 0, end = static_cast<int64_t>(size); first < end; first += kStretch)
    use(first, std::min(kStretch, end - first), room);
}

}  // namespace

float round_to(DType type, float value) {
  if (type == DType::kFp32) return value;
  if (format_of(type).is_quantised()) return ByteFormat(type).rounded(value);
  return type == DType::kBf16 ? from_bf16(to_bf16(value)) : static_cast<float>(Eigen::half(value));
}

void round_in_place(DType type, std::span<float> values) {
  if (type == DType::kFp32) return;
  if (format_of(type).is_quantised()) {
    const ByteFormat format(type);
    for (float& value : values) value = format.rounded(value);
    return;
  }
  if (type == DType::kBf16) {
    for (float& value : values) value = std::bit_cast<float>(bf16_bits(value));
    return;
  }
  through_buffer(values.size(), [&](int64_t first, int64_t count, uint16_t* bits) {
    encode_halves(type, &values[first], bits, count);
    decode_halves(type, bits, &values[first], count);
  });
}

void encode(DType type, std::span<const float> values, void* bytes, int64_t stride) {
  auto* const halves = static_cast<uint16_t*>(bytes);
  if (type == DType::kFp32) {
    spread(values.data(), std::ssize(values), static_cast<float*>(bytes), stride);
  } else if (format_of(type).is_quantised()) {
    const ByteFormat format(type);
    auto* const codes = static_cast<uint8_t*>(bytes);
    through_buffer(values.size(), [&](int64_t first, int64_t count, uint16_t* bits) {
      format.encode(&values[first], bits, count);
      spread(bits, count, codes + first * stride, stride);
    });
  } else if (stride == 1) {
    encode_halves(type, values.data(), halves, std::ssize(values));
  } else {
    through_buffer(values.size(), [&](int64_t first, int64_t count, uint16_t* bits) {
      encode_halves(type, &values[first], bits, count);
      spread(bits, count, halves + first * stride, stride);
    });
  }
}

void decode(DType type, const void* bytes, std::span<float> values, int64_t stride) {
  const auto* const halves = static_cast<const uint16_t*>(bytes);
  if (type == DType::kFp32) {
    for (int64_t n = 0; n < std::ssize(values); ++n) values[n] = static_cast<const float*>(bytes)[n * stride];
  } else if (format_of(type).is_quantised()) {
    for (int64_t n = 0; n < std::ssize(values); ++n)
      values[n] = from_byte(type, static_cast<const uint8_t*>(bytes)[n * stride]);
  } else if (stride == 1) {
    decode_halves(type, halves, values.data(), std::ssize(values));
  } else {
    through_buffer(values.size(), [&](int64_t first, int64_t count, uint16_t* bits) {
      for (int64_t n = 0; n < count; ++n) bits[n] = halves[(first + n) * stride];
      decode_halves(type, bits, &values[first], count);
    });
  }
}

}  // namespace attncheck
