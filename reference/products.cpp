#include "reference/products.hpp"

#include <utility>

namespace attncheck {
namespace {

using Matrix = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Strided = Eigen::Map<Matrix, Eigen::Unaligned, Eigen::OuterStride<>>;
using ConstStrided = Eigen::Map<const Matrix, Eigen::Unaligned, Eigen::OuterStride<>>;

Strided matrix_of(Grid& grid) {
  return {grid[0], grid.rows(), grid.columns(), Eigen::OuterStride<>(grid.pitch())};
}

ConstStrided matrix_of(const Grid& grid) {
  return {grid[0], grid.rows(), grid.columns(), Eigen::OuterStride<>(grid.pitch())};
}

// Calls use(first, panel) on stretches of the factor's rows, in float64, that stay in the cache.
template <class Use>
void for_each_panel(const Factor& factor, Index uses, const Use& use) {
  // A panel that is used once should not even leave the first level.
  const Index panel_rows = uses == 1 ? 16 : 128;
  thread_local Grid panel;
  for (Index first = 0; first < std::ssize(factor.rows); first += panel_rows) {
    Factor part = factor;
    part.rows = factor.rows.subspan(first, std::min(panel_rows, std::ssize(factor.rows) - first));
    load(panel, part);
    use(first, matrix_of(std::as_const(panel)));
  }
}

}  // namespace

void load(Grid& to, const Factor& from) {
  to.reshape(std::ssize(from.rows), from.columns);
  for (Index n = 0; n < to.rows(); ++n) {
    const auto row = Eigen::Array<float, 1, Eigen::Dynamic>::Map(from.row(n), from.columns).cast<double>();
    switch (from.form) {
      case Factor::Form::kPlain: to.row(n) = row; break;
      case Factor::Form::kMagnitude: to.row(n) = row.abs(); break;
      case Factor::Form::kSquare: to.row(n) = row.square(); break;
    }
  }
}

void multiply(Grid& product, const Grid& a, const Factor& b) {
  product.reshape(a.rows(), b.columns);
  matrix_of(product).setZero();
  for_each_panel(b, a.rows(), [&](Index first, const ConstStrided& panel) {
    matrix_of(product).noalias() += matrix_of(a).middleCols(first, panel.rows()) * panel;
  });
}

void multiply_transposed(Grid& product, const Grid& a, const Factor& b) {
  product.reshape(a.rows(), std::ssize(b.rows));
  for_each_panel(b, a.rows(), [&](Index first, const ConstStrided& panel) {
    matrix_of(product).middleCols(first, panel.rows()).noalias() = matrix_of(a) * panel.transpose();
  });
}

void add_transposed_product(double* sums, std::span<const Index> rows, const Grid& a, const Factor& b) {
  thread_local Grid factor;
  load(factor, b);
  // One product for each run of neighbouring rows.
  for (Index first = 0, end = 0; first < std::ssize(rows); first = end) {
    for (end = first + 1; end < std::ssize(rows) && rows[end] == rows[end - 1] + 1;) ++end;
    Strided(sums + rows[first] * b.columns, end - first, b.columns, Eigen::OuterStride<>(b.columns))
        .noalias() +=
        matrix_of(a).middleCols(first, end - first).transpose() * matrix_of(std::as_const(factor));
  }
}

}  // namespace attncheck
