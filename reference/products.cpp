#include "reference/products.hpp"

#include <utility>

#include "reference/eigen_product.hpp"
#include "reference/parallel.hpp"
#include "reference/processor.hpp"

namespace attncheck {
namespace {

// Threads share a product by the keys.
constexpr Index kPieceKeys = 1440;
// A multiple of the tiles in which Eigen multiplies.
constexpr Index kPanelKeys = 120;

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

// Calls use(first, panel) on stretches of those rows of the factor that stay in the cache.
template <class Use>
void for_each_panel(const Factor& factor, Index first, Index end, Index uses, const Use& use) {
  // A panel that is used once should not even leave the first level.
  const Index panel_rows = uses == 1 ? 16 : kPanelKeys;
  for (; first < end; first += panel_rows) {
    Factor panel = factor;
    panel.rows = factor.rows.subspan(first, std::min(panel_rows, end - first));
    use(first, panel);
  }
}

auto in_float64(const Factor& factor) {
  thread_local Grid grid;
  load(grid, factor);
  return whole_of(std::as_const(grid));
}

// The one element of a row that need not be zero.
struct Spike {
  Index column;
  double value;
};

// Many input families give Q, V or dO one channel a row, and then a product has one term for each pair.
// Returns whether each of the rows is of that kind. Others mostly show it in their first.
template <class RowAt>
bool find_spikes(Index rows, Index columns, const RowAt& row_at, std::vector<Spike>& spikes) {
  spikes.clear();
  for (Index n = 0; n < rows && columns >= 16; ++n) {
    const auto* const row = row_at(n);
    int32_t count = 0, place = 0;
    for (int32_t c = 0; c < static_cast<int32_t>(columns); ++c) {
      count += row[c] != 0 ? 1 : 0;
      place += row[c] != 0 ? c : 0;
    }
    if (count > 1) return false;
    spikes.push_back({place, row[place]});
  }
  return !spikes.empty();
}

bool find_spikes(const Factor& factor, std::vector<Spike>& spikes) {
  if (!find_spikes(
          std::ssize(factor.rows), factor.columns, [&](Index n) { return factor.row(n); }, spikes))
    return false;
  for (Spike& spike : spikes) {
    if (factor.form != Factor::Form::kPlain)
      spike.value = factor.form == Factor::Form::kSquare ? spike.value * spike.value : std::abs(spike.value);
  }
  return true;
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
    for_each_panel(b, first_key, end, a.rows(), [&](Index first, const Factor& panel) {
      thread_local std::vector<Spike> spikes;
      const Index count = std::ssize(panel.rows);
      if (!find_spikes(panel, spikes))
        return add_product({whole_of(sums), columns_of(a, first, count), in_float64(panel)});
      for (Index r = 0; r < a.rows(); ++r) {
        const double* weight = a[r] + first;
        double* const to = sums[r];
        for (const Spike spike : spikes) to[spike.column] += *weight++ * spike.value;
      }
    });
  });
  if (of_later_pieces.empty()) return;
  in_pieces(a.rows(), 8, [&](Index /*piece*/, Index first, Index end) {
    for (const Grid& sums : of_later_pieces) {
      for (Index r = first; r < end; ++r) product.row(r) += sums.row(r);
    }
  });
}

void multiply_transposed(Grid& product, const Grid& a, const Factor& b) {
  product.reshape(a.rows(), std::ssize(b.rows));
  thread_local std::vector<Spike> of_a;
  const bool a_has_spikes = find_spikes(
      a.rows(), a.columns(), [&](Index r) { return a[r]; }, of_a);
  const Spike* const left = of_a.data();
  const auto multiply_panel = [&](Index first, const Factor& panel) {
    thread_local std::vector<Spike> spikes;
    const Index count = std::ssize(panel.rows);
    if (a_has_spikes) {
      const auto keys = in_float64(panel);
      for (Index r = 0; r < a.rows(); ++r) {
        const Spike spike = left[r];
        double* const to = product[r] + first;
        for (Index n = 0; n < count; ++n) to[n] = spike.value * keys.data[n * keys.pitch + spike.column];
      }
    } else if (find_spikes(panel, spikes)) {
      for (Index r = 0; r < a.rows(); ++r) {
        const double* const row = a[r];
        double* to = product[r] + first;
        for (const Spike spike : spikes) *to++ = row[spike.column] * spike.value;
      }
    } else {
      for (Index r = 0; r < a.rows(); ++r) std::fill_n(product[r] + first, count, 0.0);
      add_product(
          {columns_of(product, first, count), whole_of(a), in_float64(panel), Product::Transposed::kRight});
    }
  };
  in_pieces(product.columns(), kPieceKeys, [&](Index /*piece*/, Index first, Index end) {
    for_each_panel(b, first, end, a.rows(), multiply_panel);
  });
}

void add_transposed_product(double* sums, std::span<const Index> rows, const Grid& a, const Factor& b) {
  thread_local std::vector<Spike> found;
  const bool has_spikes = find_spikes(b, found);
  const Spike* const spikes = found.data();
  const auto factor = has_spikes ? MatrixView<const double>{} : in_float64(b);
  const auto add_run = [&](Index first, Index count) {
    double* const to = sums + rows[first] * b.columns;
    const Index columns = b.columns;
    if (!has_spikes)
      return add_product(
          {{to, count, columns, columns}, columns_of(a, first, count), factor, Product::Transposed::kLeft});
    for (Index r = 0; r < a.rows(); ++r) {
      const Spike spike = spikes[r];
      const double* const weights = a[r] + first;
      for (Index n = 0; n < count && spike.value != 0; ++n)
        to[n * columns + spike.column] += weights[n] * spike.value;
    }
  };
  in_pieces(std::ssize(rows), kPieceKeys, [&](Index /*piece*/, Index first_key, Index last) {
    // One product for each run of neighbouring rows, as far as its sums stay in the cache.
    for (Index first = first_key, end = 0; first < last; first = end) {
      const Index limit = std::min(last, first + kPanelKeys);
      for (end = first + 1; end < limit && rows[end] == rows[end - 1] + 1;) ++end;
      add_run(first, end - first);
    }
  });
}

}  // namespace attncheck
