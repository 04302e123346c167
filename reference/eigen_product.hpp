// Eigen's matrix product behind plain pointers, so that it can be compiled for more than one instruction set.
#pragma once

#include <Eigen/Core>
#include <cstdint>

namespace attncheck {

// Row-major.
template <class T>
struct MatrixView {
  T* data;
  int64_t rows, columns, pitch;
};

// sums += left right, where at most one factor is transposed first.
struct Product {
  enum class Transposed : uint8_t { kNeither, kLeft, kRight };

  MatrixView<double> sums;
  MatrixView<const double> left, right;
  Transposed transposed = Transposed::kNeither;
};

// Static, since each file that includes it has other instructions.
static inline void add_with_eigen(const Product& product) {
  using Matrix = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  const auto map = [](auto view) {
    return Matrix::Map(view.data, view.rows, view.columns, Eigen::OuterStride<>(view.pitch));
  };
  auto sums = map(product.sums);
  const auto left = map(product.left), right = map(product.right);
  switch (product.transposed) {
    case Product::Transposed::kNeither: sums.noalias() += left * right; break;
    case Product::Transposed::kLeft: sums.noalias() += left.transpose() * right; break;
    case Product::Transposed::kRight: sums.noalias() += left * right.transpose(); break;
  }
}

// Only on x86-64.
void add_with_avx512(const Product& product);

}  // namespace attncheck
