#include "kernels/cpu/vector/panel.hpp"

#include <algorithm>

namespace attncheck::kernels {
namespace {

using Square = Lanes[kLanes];

// The lanes of b are numbered after those of a.
template <int... kFrom>
Lanes pick(Lanes a, Lanes b) {
  return Lanes{(kFrom < kLanes ? a : b)[kFrom % kLanes]...};
}

// Interleaves the rows by single lanes, then by pairs, then by halves.
void transpose(Square& x) {
  Square y;
  for (int64_t n = 0; n < kLanes; n += 2) {
    y[n] = pick<0, 8, 1, 9, 4, 12, 5, 13>(x[n], x[n + 1]);
    y[n + 1] = pick<2, 10, 3, 11, 6, 14, 7, 15>(x[n], x[n + 1]);
  }
  Square z;
  for (int64_t n = 0; n < kLanes; n += 2) {
    const int64_t from = n / 4 * 4 + n / 2 % 2;
    z[n] = pick<0, 1, 8, 9, 4, 5, 12, 13>(y[from], y[from + 2]);
    z[n + 1] = pick<2, 3, 10, 11, 6, 7, 14, 15>(y[from], y[from + 2]);
  }
  for (int64_t n = 0; n < 4; ++n) {
    x[n] = pick<0, 1, 2, 3, 8, 9, 10, 11>(z[n], z[n + 4]);
    x[n + 4] = pick<4, 5, 6, 7, 12, 13, 14, 15>(z[n], z[n + 4]);
  }
}

// How many of a row's first `count` elements can be moved as whole vectors.
int64_t in_vectors(const attncheck_tensor& tensor, int64_t count) {
  return tensor.stride[3] == 1 ? count / kLanes * kLanes : 0;
}

}  // namespace

void Panel::make_zeros(int64_t rows, int64_t columns) {
  reshape(rows, columns);
  std::fill_n((*this)[0], rows_ * width_, 0.0F);
}

void Panel::make_transpose(const Panel& from) {
  reshape(from.width(), from.rows());
  for (int64_t row = 0; row < rows_; row += kLanes) {
    for (int64_t column = 0; column < width_; column += kLanes) {
      Square square;
      for (int64_t n = 0; n < kLanes; ++n) square[n] = from.at(column + n, row);
      transpose(square);
      for (int64_t n = 0; n < kLanes; ++n) set(row + n, column, square[n]);
    }
  }
}

void load_floats(const attncheck_tensor& tensor, int64_t start, int64_t count, float* to) {
  const attncheck_tensor source = tensor;  // which no store can change
  const int64_t whole = in_vectors(source, count);
  for (int64_t c = 0; c < whole; c += kLanes) {
    if (source.dtype == ATTNCHECK_FP32) {
      store_lanes(to + c, load_lanes(static_cast<const float*>(source.data) + start + c));
    } else {
      LaneHalves halves;
      std::memcpy(&halves, static_cast<const uint16_t*>(source.data) + start + c, sizeof halves);
      store_lanes(to + c, widened(source.dtype, halves));
    }
  }
  if (count % kLanes != 0) store_lanes(to + count / kLanes * kLanes, Lanes{});
  for (int64_t c = whole; c < count; ++c) to[c] = load_element(source, start + c * source.stride[3]);
}

void store_floats(const attncheck_tensor& tensor, int64_t start, const float* from) {
  const attncheck_tensor target = tensor;
  const int64_t whole = in_vectors(target, target.shape[3]);
  for (int64_t c = 0; c < whole; c += kLanes) {
    if (target.dtype == ATTNCHECK_FP32) {
      store_lanes(static_cast<float*>(target.data) + start + c, load_lanes(from + c));
    } else {
      const LaneHalves halves = narrowed(target.dtype, load_lanes(from + c));
      std::memcpy(static_cast<uint16_t*>(target.data) + start + c, &halves, sizeof halves);
    }
  }
  for (int64_t c = whole; c < target.shape[3]; ++c)
    store_element(target, start + c * target.stride[3], from[c]);
}

}  // namespace attncheck::kernels
