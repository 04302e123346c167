#include "kernels/cpu/vector/vector_rope.hpp"

#include "kernels/cpu/vector/panel.hpp"

namespace attncheck::kernels {
namespace {

enum ScratchRow : uint8_t { kChannels, kCos, kSin, kFirsts, kSeconds, kScratchRows };

Lanes combined(const attncheck_rope& call, Lanes own, Lanes partner, Lanes cos, Lanes sin) {
  Lanes sum = own * cos;
  if (call.rounding == ATTNCHECK_ROUNDING_ORDERED) sum = rounded(call.x.dtype, sum);
  return fused(partner, sin, sum);
}

// Pair n has the channels n * kStep and n * kStep + gap.
template <int64_t kStep>
void rotate_pairs(const attncheck_rope& call, int64_t gap, Panel& scratch) {
  const int64_t pairs = call.cos.shape[3];
  float *const channels = scratch[kChannels], *const firsts = scratch[kFirsts],
               *const seconds = scratch[kSeconds];
  for (int64_t n = 0; n < pairs; ++n) {
    firsts[n] = channels[n * kStep];
    seconds[n] = channels[n * kStep + gap];
  }
  for (int64_t n = 0; n < pairs; n += kLanes) {
    const Lanes cos = scratch.at(kCos, n), sin = scratch.at(kSin, n);
    const Lanes first = load_lanes(firsts + n), second = load_lanes(seconds + n);
    store_lanes(firsts + n, combined(call, first, -second, cos, sin));
    store_lanes(seconds + n, combined(call, second, first, cos, sin));
  }
  for (int64_t n = 0; n < pairs; ++n) {
    channels[n * kStep] = firsts[n];
    channels[n * kStep + gap] = seconds[n];
  }
}

void rotate(const attncheck_rope& call, int64_t b, int64_t h, int64_t t, Panel& scratch) {
  const auto load = [&](const attncheck_tensor& tensor, ScratchRow row) {
    load_floats(tensor, row_start(tensor, b, h, t), tensor.shape[3], scratch[row]);
  };
  load(call.x, kChannels);
  load(call.cos, kCos);
  load(call.sin, kSin);
  if (call.pairing == ATTNCHECK_PAIRING_INTERLEAVED) {
    rotate_pairs<2>(call, 1, scratch);
  } else {
    rotate_pairs<1>(call, call.x.shape[3] / 2, scratch);
  }
  store_floats(call.out, row_start(call.out, b, h, t), scratch[kChannels]);
}

}  // namespace

void VectorRope::apply(const attncheck_rope& call, attncheck_context& /*context*/) const {
  Panel scratch;
  scratch.make_zeros(kScratchRows, call.x.shape[3]);
  for (int64_t b = 0; b < call.x.shape[0]; ++b) {
    for (int64_t t = 0; t < call.x.shape[2]; ++t) {
      for (int64_t h = 0; h < call.x.shape[1]; ++h) rotate(call, b, h, t, scratch);
    }
  }
}

}  // namespace attncheck::kernels
