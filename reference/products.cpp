#include "reference/products.hpp"

#include <utility>

#include "reference/eigen_product.hpp"
#include "reference/processor.hpp"

namespace attncheck {
namespace {

void add_product(const Product& product) {
#ifdef __x86_64__
  if (uses_avx512()) return add_with_avx512(product);
#endif
  add_with_eigen(product);
}

template <class AnyGrid>
auto columns_of(AnyGrid& grid, Index first, Index count) {
  return MatrixView<std::remove_pointer_t<decltype(grid[0])>>{grid[0] + first, grid.rows(), count,
                                                              grid.pitch()};
}

auto whole_of(auto& grid) { return columns_of(grid, 0, grid.columns()); }

void make_zeros(Grid& grid, Index rows, Index columns) {
  grid.reshape(rows, columns);
  std::fill_n(grid[0], rows * grid.pitch(), 0.0);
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
    use(first, panel);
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
  make_zeros(product, a.rows(), b.columns);
  for_each_panel(b, a.rows(), [&](Index first, const Grid& panel) {
    add_product({whole_of(product), columns_of(a, first, panel.rows()), whole_of(panel)});
  });
}

void multiply_transposed(Grid& product, const Grid& a, const Factor& b) {
  make_zeros(product, a.rows(), std::ssize(b.rows));
  for_each_panel(b, a.rows(), [&](Index first, const Grid& panel) {
    add_product({columns_of(product, first, panel.rows()), whole_of(a), whole_of(panel),
                 Product::Transposed::kRight});
  });
}

void add_transposed_product(double* sums, std::span<const Index> rows, const Grid& a, const Factor& b) {
  thread_local Grid factor;
  load(factor, b);
  // One product for each run of neighbouring rows.
  for (Index first = 0, end = 0; first < std::ssize(rows); first = end) {
    for (end = first + 1; end < std::ssize(rows) && rows[end] == rows[end - 1] + 1;) ++end;
    add_product({{sums + rows[first] * b.columns, end - first, b.columns, b.columns},
                 columns_of(a, first, end - first),
                 whole_of(std::as_const(factor)),
                 Product::Transposed::kLeft});
  }
}

}  // namespace attncheck
