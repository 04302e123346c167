#include "reference/products.hpp"

#include <utility>

#include "reference/eigen_product.hpp"
#include "reference/parallel.hpp"
#include "reference/processor.hpp"

namespace attncheck {
namespace {

// Threads share a product by the keys.
constexpr Index kPieceKeys = 2048;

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

// Calls use(first, panel) on stretches of those rows of the factor, in float64, that stay in the cache.
template <class Use>
void for_each_panel(const Factor& factor, Index first, Index end, Index uses, const Use& use) {
  // A panel that is used once should not even leave the first level.
  const Index panel_rows = uses == 1 ? 16 : 128;
  thread_local Grid panel;
  for (; first < end; first += panel_rows) {
    Factor part = factor;
    part.rows = factor.rows.subspan(first, std::min(panel_rows, end - first));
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
  const Index keys = std::ssize(b.rows);
  std::vector<Grid> of_later_pieces(static_cast<size_t>((keys - 1) / kPieceKeys));
  in_pieces(keys, kPieceKeys, [&](Index piece, Index first_key, Index end) {
    Grid& sums = piece == 0 ? product : of_later_pieces[piece - 1];
    make_zeros(sums, a.rows(), b.columns);
    for_each_panel(b, first_key, end, a.rows(), [&](Index first, const Grid& panel) {
      add_product({whole_of(sums), columns_of(a, first, panel.rows()), whole_of(panel)});
    });
  });
  for (const Grid& sums : of_later_pieces) {
    for (Index r = 0; r < a.rows(); ++r) product.row(r) += sums.row(r);
  }
}

void multiply_transposed(Grid& product, const Grid& a, const Factor& b) {
  product.reshape(a.rows(), std::ssize(b.rows));
  in_pieces(product.columns(), kPieceKeys, [&](Index /*piece*/, Index first_key, Index end) {
    for_each_panel(b, first_key, end, a.rows(), [&](Index first, const Grid& panel) {
      for (Index r = 0; r < a.rows(); ++r) std::fill_n(product[r] + first, panel.rows(), 0.0);
      add_product({columns_of(product, first, panel.rows()), whole_of(a), whole_of(panel),
                   Product::Transposed::kRight});
    });
  });
}

void add_transposed_product(double* sums, std::span<const Index> rows, const Grid& a, const Factor& b) {
  thread_local Grid loaded;
  load(loaded, b);
  const auto factor = whole_of(std::as_const(loaded));
  in_pieces(std::ssize(rows), kPieceKeys, [&](Index /*piece*/, Index first_key, Index last) {
    // One product for each run of neighbouring rows, as far as its sums stay in the cache.
    for (Index first = first_key, end = 0; first < last; first = end) {
      const Index limit = std::min(last, first + 256);
      for (end = first + 1; end < limit && rows[end] == rows[end - 1] + 1;) ++end;
      add_product({{sums + rows[first] * b.columns, end - first, b.columns, b.columns},
                   columns_of(a, first, end - first),
                   factor,
                   Product::Transposed::kLeft});
    }
  });
}

}  // namespace attncheck
