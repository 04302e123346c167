// How one token's row is read, dequantised and written.
#include "kernels/cpu/quantised.hpp"
#include "kernels/cpu/serving.hpp"

namespace attncheck::kernels {

int64_t Serving::offset(const attncheck_tensor& tensor, Place place, int64_t h) const {
  return place.page * tensor.stride[0] + h * tensor.stride[1] + place.slot * tensor.stride[2];
}

float Serving::decode(uint32_t dtype, uint8_t code) const { return from_code(dtype, code); }

const Serving::CodeValues& Serving::values_of_codes(uint32_t dtype) const {
  const auto [entry, is_new] = code_values_.try_emplace(dtype);
  for (size_t code = 0; is_new && code < entry->second.size(); ++code)
    entry->second[code] = decode(dtype, static_cast<uint8_t>(code));
  return entry->second;
}

float Serving::scale_at(const attncheck_tensor& scales, Place place, int64_t h) const {
  return load_element(scales, offset(broadcastable(scales), place, h));
}

void Serving::load_token(const attncheck_tensor& tensor, const attncheck_tensor& scales, Place place,
                         int64_t h, std::span<float> row) const {
  const attncheck_tensor source = tensor;  // which no store can change
  const int64_t start = offset(tensor, place, h), stride = source.stride[3];
  if (is_quantised(source)) {
    const uint8_t* codes = static_cast<const uint8_t*>(source.data) + start;
    const CodeValues& values = values_of_codes(source.dtype);
    for (int64_t c = 0; c < std::ssize(row); ++c) row[c] = values[codes[c * stride]];
  } else if (stride == 1) {  // which vectorises
    for (int64_t c = 0; c < std::ssize(row); ++c) row[c] = load_element(source, start + c);
  } else {
    for (int64_t c = 0; c < std::ssize(row); ++c) row[c] = load_element(source, start + c * stride);
  }
  if (!present(scales)) return;
  const float scale = scale_at(scales, place, h);
  for (float& value : row) value *= scale;
}

void Serving::store_token(const attncheck_tensor& tensor, Place place, int64_t h,
                          std::span<const float> row) const {
  const attncheck_tensor target = tensor;
  const int64_t start = offset(tensor, place, h);
  if (is_quantised(target)) {
    uint8_t* codes = static_cast<uint8_t*>(target.data) + start;
    for (int64_t c = 0; c < std::ssize(row); ++c) codes[c * target.stride[3]] = to_code(target.dtype, row[c]);
  } else {
    for (int64_t c = 0; c < std::ssize(row); ++c) store_element(target, start + c * target.stride[3], row[c]);
  }
}

void Serving::load_query(const Call& call, Place place, int64_t h, std::span<float> q) const {
  load_token(call.q, call.q_scale, place, h, q);
}

void Serving::load_cached(const Call& call, Place place, int64_t h, std::span<float> k,
                          std::span<float> v) const {
  load_token(call.k, call.k_scale, place, h, k);
  load_token(call.v, call.v_scale, place, h, v);
}

void Serving::load_new(const Call& call, Place place, int64_t h, std::span<float> k,
                       std::span<float> v) const {
  load_token(call.k_new, {}, place, h, k);
  load_token(call.v_new, {}, place, h, v);
}

void Serving::store_cached(const attncheck_tensor& cache, const attncheck_tensor& scales, Place place,
                           int64_t h, std::span<float> row) const {
  const float scale = present(scales) ? scale_at(scales, place, h) : 1;
  for (float& value : row) value /= scale;
  store_token(cache, place, h, row);
}

Place Serving::append_place(const Call& call, int64_t b, int64_t i) const {
  return key_place(call, b, kv_len(call, b) - q_len(call, b) + i);
}

void Serving::append(const Call& call, int64_t b) const {
  std::vector<float> k(static_cast<size_t>(call.k.shape[3])), v(static_cast<size_t>(call.v.shape[3]));
  for (int64_t i = 0; i < q_len(call, b); ++i) {
    const Place to = append_place(call, b, i);
    for (int64_t h = 0; h < call.k.shape[1]; ++h) {
      load_new(call, first_query(call, b) + i, h, k, v);
      store_cached(call.k, call.k_scale, to, h, k);
      store_cached(call.v, call.v_scale, to, h, v);
    }
  }
}

}  // namespace attncheck::kernels
