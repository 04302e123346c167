// Eigen's product fixes its instruction set at compile time, and would need a float64 copy of each operand,
// gathered and in each form. Here those steps happen while a panel of the operand is put into the cache.
#include "reference/products.hpp"

#include <cstring>
#include <string_view>

namespace attncheck {
namespace {

constexpr Index kTileRows = 6;
constexpr Index kWidestPanel = 32;
constexpr Index kPanelDepth = 128;  // a panel stays in the first cache,
constexpr Index kBandRows = 192;    // and the band of the left side that meets it in the second

// The left side, of which element (i, k) is data[i * row_step + k * depth_step].
struct Left {
  const double* data;
  Index row_step, depth_step;
};

struct Tile {
  Left left;
  const double* panel;
  Index rows, depth;
  std::array<double*, kTileRows> results;
  bool adds;
};

// The sums stay in registers. Each is one chain of fused steps, whatever the width of a vector.
template <Index kLanes, Index kVectors, Index kRows>
[[gnu::always_inline]] inline void multiply_tile(const Tile& tile) {
  if constexpr (kRows > 1) {
    if (tile.rows < kRows) return multiply_tile<kLanes, kVectors, kRows - 1>(tile);
  }
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from a dependent alias
  typedef double Vector __attribute__((vector_size(kLanes * sizeof(double)), aligned(8), may_alias));
  Vector sums[kRows][kVectors] = {};
  const auto [left, row_step, depth_step] = tile.left;
  const Vector* const panel = reinterpret_cast<const Vector*>(tile.panel);
  for (Index i = 0; i < kRows; ++i) {
    for (Index v = 0; v < kVectors; ++v) __builtin_prefetch(tile.results[i] + v * kLanes, 1);
  }
#pragma GCC unroll 2
  for (Index k = 0; k < tile.depth; ++k) {
#pragma GCC unroll 6
    for (Index i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
      for (Index v = 0; v < kVectors; ++v)
        sums[i][v] += left[i * row_step + k * depth_step] * panel[k * kVectors + v];
    }
  }
  const bool adds = tile.adds;
#pragma GCC unroll 6
  for (Index i = 0; i < kRows; ++i) {
    Vector* const results = reinterpret_cast<Vector*>(tile.results[i]);
#pragma GCC unroll 4
    for (Index v = 0; v < kVectors; ++v) results[v] = adds ? results[v] + sums[i][v] : sums[i][v];
  }
}

struct Tiling {
  Index width;
  void (*multiply)(const Tile&);
};

template <Index kWidth>
void narrow_tile(const Tile& tile) {
  multiply_tile<4, kWidth / 4, kTileRows>(tile);
}

#ifdef __x86_64__
template <Index kWidth>
[[gnu::target("avx512f")]] void wide_tile(const Tile& tile) {
  multiply_tile<8, kWidth / 8, kTileRows>(tile);
}
#endif

Tiling tiling_for(Index columns) {
#ifdef __x86_64__
  if (columns > 24 && products_use_avx512()) return {32, wide_tile<32>};
  if (columns > 8 && products_use_avx512()) return {16, wide_tile<16>};
#endif
  return columns > 4 ? Tiling{8, narrow_tile<8>} : Tiling{4, narrow_tile<4>};
}

using Floats = float __attribute__((vector_size(16), aligned(4), may_alias));
using Doubles = double __attribute__((vector_size(32), aligned(8), may_alias));

void put(double* to, const Floats& values, Operand::Form form) {
  Doubles wide{values[0], values[1], values[2], values[3]};
  if (form == Operand::Form::kMagnitude) wide = wide > -wide ? wide : -wide;
  if (form == Operand::Form::kSquare) wide *= wide;
  *reinterpret_cast<Doubles*>(to) = wide;
}

// Up to four of the values from `first` to `end`, then zeros.
Floats four_of(const float* row, Index first, Index end) {
  if (first + 4 <= end) return *reinterpret_cast<const Floats*>(row + first);
  const auto at = [&](Index n) { return n < end ? row[n] : 0.0F; };
  return Floats{at(first), at(first + 1), at(first + 2), 0};
}

// Where a panel lies in the right side.
struct Place {
  Index k, depth, j, width;
};

void fill_panel(double* panel, Operand b, Place at) {
  for (Index k = 0; k < at.depth; ++k) {
    const float* const row = b.row(at.k + k);
    for (Index j = 0; j < at.width; j += 4)
      put(panel + k * at.width + j, four_of(row, at.j + j, b.columns), b.form);
  }
}

void fill_transposed_panel(double* panel, Operand b, Place at) {
  for (Index j = 0; j < at.width; j += 4) {
    // Columns past the end repeat the last one, and their results are dropped.
    const auto row = [&](Index n) { return b.row(std::min(at.j + j + n, std::ssize(b.rows) - 1)) + at.k; };
    const std::array rows{row(0), row(1), row(2), row(3)};
    for (Index k = 0; k < at.depth; ++k)
      put(panel + k * at.width + j, Floats{rows[0][k], rows[1][k], rows[2][k], rows[3][k]}, b.form);
  }
}

struct Product {
  Left left;
  Index rows, depth, columns;
  bool adds;
};

// For a tile that reaches past the last column.
void multiply_cut_tile(const Tiling& tiling, const Tile& tile, Index columns) {
  double whole[kTileRows][kWidestPanel];
  Tile apart{tile.left, tile.panel, tile.rows, tile.depth, {}, false};
  for (Index i = 0; i < tile.rows; ++i) apart.results[i] = whole[i];
  tiling.multiply(apart);
  for (Index i = 0; i < tile.rows; ++i) {
    double* const results = tile.results[i];
    for (Index j = 0; j < columns; ++j) results[j] = tile.adds ? results[j] + whole[i][j] : whole[i][j];
  }
}

template <auto kFillPanel, class ResultRow>
void run(const Product& p, const Operand& b, const ResultRow& result_row) {
  alignas(64) double panel[kPanelDepth * kWidestPanel];
  for (Index band = 0; band < p.rows; band += kBandRows) {
    const Index band_end = std::min(p.rows, band + kBandRows);
    for (Index k = 0; k < p.depth; k += kPanelDepth) {
      Tile tile{p.left, panel, 0, std::min(kPanelDepth, p.depth - k), {}, p.adds || k > 0};
      for (Index j = 0; j < p.columns;) {
        const Tiling tiling = tiling_for(p.columns - j);
        kFillPanel(panel, b, {k, tile.depth, j, tiling.width});
        for (Index i = band; i < band_end; i += kTileRows) {
          tile.left.data = p.left.data + i * p.left.row_step + k * p.left.depth_step;
          tile.rows = std::min(kTileRows, band_end - i);
          for (Index n = 0; n < tile.rows; ++n) tile.results[n] = result_row(i + n) + j;
          if (j + tiling.width <= p.columns) {
            tiling.multiply(tile);
          } else {
            multiply_cut_tile(tiling, tile, p.columns - j);
          }
        }
        j += tiling.width;
      }
    }
  }
}

}  // namespace

bool products_use_avx512() {
#ifdef __x86_64__
  static const bool chosen = [] {
    const char* const setting = std::getenv("ATTNCHECK_AVX512");
    return __builtin_cpu_supports("avx512f") && (setting == nullptr || std::string_view(setting) != "0");
  }();
  return chosen;
#else
  return false;
#endif
}

void load(Grid& to, const Operand& from) {
  to.reshape(std::ssize(from.rows), from.columns);
  for (Index r = 0; r < to.rows(); ++r) {
    for (Index c = 0; c < from.columns; c += 4)
      put(to[r] + c, four_of(from.row(r), c, from.columns), from.form);
  }
}

// A Grid's rows have room for whole vectors, so its tiles are seldom cut.
void multiply(Grid& product, const Grid& a, const Operand& b) {
  product.reshape(a.rows(), b.columns);
  run<fill_panel>({{a[0], a.pitch(), 1}, a.rows(), a.columns(), round_up(b.columns, 4), false}, b,
                  [&](Index i) { return product[i]; });
}

void multiply_transposed(Grid& product, const Grid& a, const Operand& b) {
  product.reshape(a.rows(), std::ssize(b.rows));
  run<fill_transposed_panel>(
      {{a[0], a.pitch(), 1}, a.rows(), a.columns(), round_up(product.columns(), 4), false}, b,
      [&](Index i) { return product[i]; });
}

void add_transposed_product(double* sums, std::span<const Index> rows, const Grid& a, const Operand& b) {
  run<fill_panel>({{a[0], 1, a.pitch()}, a.columns(), a.rows(), b.columns, true}, b,
                  [&](Index i) { return sums + rows[i] * b.columns; });
}

}  // namespace attncheck
