#include "kernels/cpu/vector/products.hpp"

namespace attncheck::kernels {
namespace {

constexpr int64_t kRegisterRows = 6;

// to(i)[j] gets the sum over k of left(i, k) * right[k][j].
template <class Result, class Left>
struct Product {
  int64_t rows;
  bool adds;
  Result to;
  Left left;
  const Panel& right;
};

// The sums stay in registers. Each is one chain of fused steps, whatever the width of a vector.
template <int64_t kWidth, int64_t kVectors, int64_t kRows = kRegisterRows>
[[gnu::always_inline]] inline void multiply_rows(const auto& product, int64_t first, int64_t column) {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from a dependent alias
  typedef float Vector __attribute__((vector_size(kWidth * sizeof(float)), aligned(4), may_alias));
  const int64_t depth = product.right.rows(), pitch = product.right.width();
  for (; first + kRows <= product.rows; first += kRows) {
    Vector sums[kRows][kVectors] = {};
    const float* right = product.right[0] + column;
    for (int64_t k = 0; k < depth; ++k, right += pitch) {
#pragma GCC unroll 12
      for (int64_t n = 0; n < kRows * kVectors; ++n) {
        sums[n / kVectors][n % kVectors] +=
            product.left(first + n / kVectors, k) * reinterpret_cast<const Vector*>(right)[n % kVectors];
      }
    }
#pragma GCC unroll 6
    for (int64_t i = 0; i < kRows; ++i) {
      Vector* const to = reinterpret_cast<Vector*>(product.to(first + i) + column);
#pragma GCC unroll 2
      for (int64_t v = 0; v < kVectors; ++v) to[v] = product.adds ? to[v] + sums[i][v] : sums[i][v];
    }
  }
  if constexpr (kRows > 1)
    multiply_rows<kWidth, kVectors, kRows == kRegisterRows ? 4 : kRows / 2>(product, first, column);
}

#ifdef __x86_64__
// Returns how many columns it has done.
template <class AnyProduct>
[[gnu::target("avx512f"), gnu::flatten]] int64_t multiply_with_avx512(const AnyProduct product) {
  int64_t column = 0;
  for (; column + 32 <= product.right.width(); column += 32) multiply_rows<16, 2>(product, 0, column);
  return column;
}
#endif

template <class Result, class Left>
[[gnu::flatten]] void compute(int64_t rows, bool adds, Result to, Left left, const Panel& right) {
  const Product<Result, Left> product{rows, adds, to, left, right};
  int64_t column = 0;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) column = multiply_with_avx512(product);
#endif
  for (; column + 2 * kLanes <= right.width(); column += 2 * kLanes)
    multiply_rows<kLanes, 2>(product, 0, column);
  if (column < right.width()) multiply_rows<kLanes, 1>(product, 0, column);
}

// A panel's rows, with what finds them held in registers.
auto rows_of(auto& panel) {
  return [first = panel[0], pitch = panel.width()](int64_t row) { return first + row * pitch; };
}

}  // namespace

void multiply(Panel& to, const Panel& by_key, Keys keys, const Panel& right) {
  to.reshape(std::ssize(keys), right.width());
  const auto left = [row = rows_of(by_key), keys](int64_t i, int64_t k) { return row(keys[i])[k]; };
  compute(to.rows(), false, rows_of(to), left, right);
}

void add_transposed_product(Panel& to, const Panel& by_key, Keys keys, const Panel& right) {
  const auto left = [row = rows_of(by_key), keys](int64_t i, int64_t k) { return row(keys[k])[i]; };
  compute(to.rows(), true, rows_of(to), left, right);
}

void add_product(Panel& by_key, Keys keys, const Panel& left, const Panel& right) {
  const auto to = [row = rows_of(by_key), keys](int64_t i) { return row(keys[i]); };
  const auto factor = [row = rows_of(left)](int64_t i, int64_t k) { return row(i)[k]; };
  compute(std::ssize(keys), true, to, factor, right);
}

}  // namespace attncheck::kernels
