// Counter-based random numbers, and the little mathematics that inputs need. Only integer operations and
// correctly rounded +, -, *, / and sqrt decide a bit, so a saved case means the same on every machine.
#pragma once

#include <cmath>
#include <cstdint>

#include "fuzz/case/case.hpp"
#include "reference/parallel.hpp"
#include "reference/processor.hpp"

namespace attncheck {

// One for each tensor or choice. The numbers are part of the case format. Features have the others.
enum class Stream : uint8_t {
  kQ = 1,
  kK = 2,
  kV = 3,
  kDo = 4,
  kFamily = 11,
  kRows = 12,
  kX = 13,
  kAngle = 14
};

// A point in a tree of random numbers: draw[b][h][i][c] depends on nothing but the seed, stream and
// coordinates.
class Draw {
 public:
  Draw(Index seed, Stream stream)
      : bits_(mix(mix(static_cast<uint64_t>(seed)) + static_cast<uint64_t>(stream))) {}

  Draw operator[](Index coordinate) const {
    return Draw(mix(bits_ + (static_cast<uint64_t>(coordinate) + 1) * 0x9e3779b97f4a7c15ULL));
  }

  uint64_t bits() const { return bits_; }
  Index below(Index limit) const { return static_cast<Index>(bits_ % static_cast<uint64_t>(limit)); }
  bool one_in(Index odds) const { return below(odds) == 0; }
  double uniform() const { return static_cast<double>(bits_ >> 11) * 0x1p-53; }

  // Mean 0 and variance 1: the sum of four uniform numbers, which stays within 3.47.
  float normal() const {
    const uint64_t pairs = (bits_ & 0x0000ffff0000ffffULL) + ((bits_ >> 16) & 0x0000ffff0000ffffULL);
    const auto sum = static_cast<int32_t>((pairs & 0xffffffffULL) + (pairs >> 32));
    return (static_cast<float>(sum) - 131070.5F) * 2.64289988e-5F;
  }

 private:
  explicit Draw(uint64_t bits) : bits_(bits) {}

  // The finaliser of SplitMix64.
  static uint64_t mix(uint64_t z) {
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ULL;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebULL;
    return z ^ (z >> 31);
  }

  uint64_t bits_;
};

inline double portable_exp2(double x) {
  const double whole = std::floor(x);
  const double y = (x - whole) * 0.6931471805599453;
  double sum = 1;
  for (int n = 18; n > 0; --n) sum = 1 + sum * y / n;
  return std::ldexp(sum, static_cast<int>(whole));
}

struct CosSin {
  double cos, sin;
};

// Of the angle quarter_turns * pi / 2. It has no branch, so that loops vectorise.
inline CosSin portable_cos_sin(double quarter_turns) {
  const double quadrant = std::floor(quarter_turns + 0.5);
  const double x = (quarter_turns - quadrant) * 1.5707963267948966;
  double cos = 1;
  double sin = 1;
#pragma GCC unroll 7
  for (int n = 14; n > 0; n -= 2) {
    cos = 1 - cos * x * x / (n * (n - 1));
    sin = 1 - sin * x * x / (n * (n + 1));
  }
  sin *= x;
  const double turned = quadrant - 4 * std::floor(quadrant / 4);
  const bool odd = std::abs(turned - 2) == 1;
  const double sign = turned < 2 ? 1 : -1;
  return {sign * (odd ? -sin : cos), sign * (odd ? cos : sin)};
}

template <class T, class Value>
void draw_elements(std::span<T> elements, Draw row, const Value& value) {
  for (Index c = 0; c < std::ssize(elements); ++c) elements[c] = value(row[c]);
}

#ifdef __x86_64__
// The same steps. Only AVX-512 multiplies 64-bit integers in vectors.
template <class T, class Value>
[[gnu::target("avx512dq,avx512vl"), gnu::flatten]] void draw_row_with_avx512(std::span<T> elements, Draw row,
                                                                             const Value& value) {
  draw_elements(elements, row, value);
}
#endif

template <class T, class Value>
void draw_row(std::span<T> elements, Draw row, const Value& value) {
#ifdef __x86_64__
  if (uses_avx512()) return draw_row_with_avx512(elements, row, value);
#endif
  draw_elements(elements, row, value);
}

// A tensor whose element is value(draw[b][h][i][c]).
template <class T, class Value>
Tensor<T> draw_tensor(const Shape& shape, const Draw& draw, const Value& value) {
  Tensor<T> tensor(shape, Unset{});
  parallel_rows(shape, [&](Index b, Index h, Index i) {
    draw_row(std::span(tensor.row(b, h, i), static_cast<size_t>(shape[3])), draw[b][h][i], value);
  });
  return tensor;
}

inline Tensor<float> normal_tensor(const Shape& shape, const Draw& draw) {
  return draw_tensor<float>(shape, draw, [](const Draw& element) { return element.normal(); });
}

// Gives a tensor the values that a broadcast view of it has.
template <class T>
void repeat_for_view(Tensor<T>& tensor, View view) {
  if (!is_broadcast(view)) return;
  for_each_row(tensor.shape(), [&](Index b, Index h, Index i) {
    const T* first = tensor.row(view == View::kBroadcastBatch ? 0 : b, view == View::kBroadcastHeads ? 0 : h,
                                view == View::kBroadcastRows ? 0 : i);
    if (first != tensor.row(b, h, i)) std::copy_n(first, tensor.columns(), tensor.row(b, h, i));
  });
}

}  // namespace attncheck
