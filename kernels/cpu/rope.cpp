#include "kernels/cpu/rope.hpp"

namespace attncheck::kernels {

Rope::Channels Rope::channels_of(const attncheck_rope& call, int64_t pair) const {
  if (call.pairing == ATTNCHECK_PAIRING_INTERLEAVED) return {2 * pair, 2 * pair + 1};
  return {pair, pair + call.x.shape[3] / 2};
}

Rope::Turn Rope::load_turn(const attncheck_rope& call, int64_t b, int64_t h, int64_t t, int64_t pair) const {
  return {load_element(call.cos, row_start(call.cos, b, h, t) + pair * call.cos.stride[3]),
          load_element(call.sin, row_start(call.sin, b, h, t) + pair * call.sin.stride[3])};
}

float Rope::combine(const attncheck_rope& call, float own, float partner, Turn turn) const {
  const float product = own * turn.cos;
  return std::fma(partner, turn.sin,
                  call.rounding == ATTNCHECK_ROUNDING_ORDERED ? rounded(call.x.dtype, product) : product);
}

void Rope::rotate_row(const attncheck_rope& call, int64_t b, int64_t h, int64_t t) const {
  const int64_t from = row_start(call.x, b, h, t);
  const int64_t to = row_start(call.out, b, h, t);
  for (int64_t pair = 0; pair < call.cos.shape[3]; ++pair) {
    const auto [first, second] = channels_of(call, pair);
    const Turn turn = load_turn(call, b, h, t, pair);
    const float x_first = load_element(call.x, from + first * call.x.stride[3]);
    const float x_second = load_element(call.x, from + second * call.x.stride[3]);
    store_element(call.out, to + first * call.out.stride[3], combine(call, x_first, -x_second, turn));
    store_element(call.out, to + second * call.out.stride[3], combine(call, x_second, x_first, turn));
  }
}

void Rope::apply(const attncheck_rope& call, attncheck_context& /*context*/) const {
  for (int64_t b = 0; b < call.x.shape[0]; ++b) {
    for (int64_t t = 0; t < call.x.shape[2]; ++t) {
      for (int64_t h = 0; h < call.x.shape[1]; ++h) rotate_row(call, b, h, t);
    }
  }
}

}  // namespace attncheck::kernels
