#include "kernels/cpu/rope_qk.hpp"

#include <vector>

#include "kernels/common/views.hpp"

namespace attncheck::kernels {

int64_t RopeQk::position_of(const Call& call, int64_t b, int64_t t) const {
  return present(call.positions) ? static_cast<const int64_t*>(call.positions.data)[b * call.q.shape[2] + t]
                                 : t;
}

float RopeQk::frequency_of(const Call& call, int64_t pair) const {
  return 1 / std::pow(static_cast<float>(call.theta),
                      static_cast<float>(2 * pair) / static_cast<float>(call.rotary_dim));
}

float RopeQk::angle_of(const Call& /*call*/, int64_t position, float frequency) const {
  return static_cast<float>(position) * frequency;
}

int64_t RopeQk::table_offset(const Call& /*call*/, const attncheck_tensor& table, int64_t b, int64_t position,
                             int64_t pair) const {
  return (table.shape[0] == 1 ? 0 : b * table.stride[0]) + position * table.stride[1] +
         pair * table.stride[2];
}

RopeQk::Channels RopeQk::channels_of(const Call& call, int64_t pair) const {
  if (call.pairing == ATTNCHECK_PAIRING_INTERLEAVED) return {2 * pair, 2 * pair + 1};
  return {pair, pair + call.rotary_dim / 2};
}

float RopeQk::combine(const Call& call, float own, float partner, Turn turn) const {
  const float product = own * turn.cos;
  if (call.rounding == ATTNCHECK_ROUNDING_EAGER) {
    const uint32_t promoted = call.cos.dtype == call.q.dtype ? call.q.dtype : uint32_t{ATTNCHECK_FP32};
    return rounded(promoted, product) + rounded(promoted, partner * turn.sin);
  }
  return std::fma(partner, turn.sin,
                  call.rounding == ATTNCHECK_ROUNDING_ORDERED ? rounded(call.q.dtype, product) : product);
}

void RopeQk::rotate_pair(const Call& call, const Row& row, Channels channels, Turn turn) const {
  const float first = row.load(channels.first), second = row.load(channels.second);
  row.store(channels.first, combine(call, first, -second, turn));
  row.store(channels.second, combine(call, second, first, turn));
}

void RopeQk::pass_through(const Call& call, const Row& row) const {
  for (int64_t channel = call.rotary_dim; channel < call.q.shape[3] && call.in_place == 0; ++channel)
    row.store(channel, row.load(channel));
}

void RopeQk::rotate_head(const Call& call, const Row& row, std::span<const Turn> turns) const {
  pass_through(call, row);
  for (int64_t pair = 0; pair < std::ssize(turns); ++pair)
    rotate_pair(call, row, channels_of(call, pair), turns[pair]);
}

void RopeQk::rotate(const Call& call, float direction) const {
  const int64_t pairs = call.rotary_dim / 2;
  std::vector<float> frequencies(static_cast<size_t>(pairs));
  for (int64_t pair = 0; pair < pairs && call.theta != 0; ++pair)
    frequencies[pair] = frequency_of(call, pair);
  const auto turn_of = [&](int64_t b, int64_t position, int64_t pair) -> Turn {
    if (call.theta == 0) {
      return {load_element(call.cos, table_offset(call, call.cos, b, position, pair)),
              direction * load_element(call.sin, table_offset(call, call.sin, b, position, pair))};
    }
    const float angle = angle_of(call, position, frequencies[pair]);
    return {std::cos(angle), direction * std::sin(angle)};
  };

  std::vector<Turn> turns(static_cast<size_t>(pairs));
  for (int64_t b = 0; b < call.q.shape[0]; ++b) {
    for (int64_t t = 0; t < call.q.shape[2]; ++t) {
      const int64_t position = position_of(call, b, t);
      for (int64_t pair = 0; pair < pairs; ++pair) turns[pair] = turn_of(b, position, pair);
      for (const auto& [in, out] : {std::pair{&call.q, &call.q_out}, {&call.k, &call.k_out}}) {
        for (int64_t h = 0; h < in->shape[1]; ++h)
          rotate_head(call, {*in, *out, row_start(*in, b, h, t), row_start(*out, b, h, t)}, turns);
      }
    }
  }
}

RopeQk::Call RopeQk::on_gradients(Call call) {
  call.q = call.dq_out;
  call.k = call.dk_out;
  call.q_out = call.dq;
  call.k_out = call.dk;
  return call;
}

void RopeQk::forward(const Call& call, attncheck_context& /*context*/) const { rotate(call, 1); }
void RopeQk::backward(const Call& call, attncheck_context& /*context*/) const {
  rotate(on_gradients(call), -1);
}

}  // namespace attncheck::kernels
