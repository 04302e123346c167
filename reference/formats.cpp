#include "reference/formats.hpp"

#include <Eigen/Core>

namespace attncheck {
namespace {

template <class Use>
auto with_element_type(DType type, const Use& use) {
  switch (type) {
    case DType::kBf16: return use(Eigen::bfloat16{});
    case DType::kFp16: return use(Eigen::half{});
    case DType::kFp32: break;
  }
  return use(float{});
}

}  // namespace

float round_to(DType type, float value) {
  return with_element_type(type, [&]<class T>(T) { return static_cast<float>(T(value)); });
}

void round_in_place(DType type, std::span<float> values) {
  with_element_type(type, [&]<class T>(T) {
    for (float& value : values) value = static_cast<float>(T(value));
  });
}

void encode(DType type, std::span<const float> values, void* bytes, int64_t stride) {
  with_element_type(type, [&]<class T>(T) {
    T* elements = static_cast<T*>(bytes);
    for (int64_t n = 0; n < std::ssize(values); ++n) elements[n * stride] = T(values[n]);
  });
}

void decode(DType type, const void* bytes, std::span<float> values, int64_t stride) {
  with_element_type(type, [&]<class T>(T) {
    const T* elements = static_cast<const T*>(bytes);
    for (int64_t n = 0; n < std::ssize(values); ++n) values[n] = static_cast<float>(elements[n * stride]);
  });
}

}  // namespace attncheck
