// Eigen's product fixes its instruction set at compile time, and would need a float64 copy of each operand,
// gathered and in each form. Here those steps happen while a panel of the operand is put into the cache.
#include "reference/products.hpp"

#include <bit>

#include "reference/processor.hpp"

#ifdef __AVX__
#include <immintrin.h>
#endif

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
  if (columns > 24 && uses_avx512()) return {32, wide_tile<32>};
  if (columns > 8 && uses_avx512()) return {16, wide_tile<16>};
#endif
  return columns > 4 ? Tiling{8, narrow_tile<8>} : Tiling{4, narrow_tile<4>};
}

using Form = Factor::Form;
using Floats = float __attribute__((vector_size(16), aligned(4), may_alias));
using Doubles = double __attribute__((vector_size(32), aligned(8), may_alias));
using Bits = int64_t __attribute__((vector_size(32)));

template <Form kForm>
void put(double* to, const Floats& values) {
#ifdef __AVX__
  Doubles wide = _mm256_cvtps_pd(values);  // GCC's own conversion goes by halves
#else
  Doubles wide = __builtin_convertvector(values, Doubles);
#endif
  if (kForm == Form::kMagnitude) wide = std::bit_cast<Doubles>(std::bit_cast<Bits>(wide) & INT64_MAX);
  if (kForm == Form::kSquare) wide *= wide;
  *reinterpret_cast<Doubles*>(to) = wide;
}

// Fills `width` places, a multiple of four, with `count` values and then zeros.
template <Form kForm>
void put_row(double* to, Index width, const float* from, Index count) {
  Index j = 0;
  for (; j + 4 <= count; j += 4) put<kForm>(to + j, *reinterpret_cast<const Floats*>(from + j));
  const auto at = [&](Index n) { return n < count ? from[n] : 0.0F; };
  for (; j < width; j += 4) put<kForm>(to + j, Floats{at(j), at(j + 1), at(j + 2), 0});
}

constexpr Index kLineFloats = 16;
void fetch(const float* line) { __builtin_prefetch(line, 0, 2); }

// Where a panel lies in the right side.
struct Place {
  Index k, depth, j, width;
};

// Both ways of filling a panel also fetch what a later one will read.
template <Form kForm>
struct Upright {
  static void fill(double* panel, Factor b, Place at) {
    const Index count = std::min(at.width, b.columns - at.j);
    const Index later = std::min(at.depth, std::ssize(b.rows) - at.k - at.depth);
    for (Index k = 0; k < later; ++k) {
      for (Index j = 0; j < count; j += kLineFloats) fetch(b.row(at.k + at.depth + k) + at.j + j);
    }
    for (Index j = 0; j + 8 <= count; j += 8) {
      for (Index k = 0; k < at.depth; ++k)
        put_row<kForm>(panel + k * at.width + j, 8, b.row(at.k + k) + at.j + j, 8);
    }
    const Index done = count / 8 * 8;
    for (Index k = 0; k < at.depth && done < at.width; ++k)
      put_row<kForm>(panel + k * at.width + done, at.width - done, b.row(at.k + k) + at.j + done,
                     count - done);
  }
};

template <Form kForm>
struct Transposed {
  static void fill(double* panel, Factor b, Place at) {
    // Columns past the end repeat the last one, and their results are dropped.
    const auto row = [&](Index n) { return b.row(std::min(at.j + n, std::ssize(b.rows) - 1)) + at.k; };
    for (Index j = 0; j < at.width; j += 4) {
      const std::array rows{row(j), row(j + 1), row(j + 2), row(j + 3)};
      double* const to = panel + j;
      Index k = 0;
      for (; k + 4 <= at.depth; k += 4) {
        const auto four = [&](Index n) -> Floats { return *reinterpret_cast<const Floats*>(rows[n] + k); };
        const auto low = [](Floats x, Floats y) { return Floats{x[0], y[0], x[1], y[1]}; };
        const auto high = [](Floats x, Floats y) { return Floats{x[2], y[2], x[3], y[3]}; };
        const Floats even_low = low(four(0), four(2)), odd_low = low(four(1), four(3));
        const Floats even_high = high(four(0), four(2)), odd_high = high(four(1), four(3));
        put<kForm>(to + k * at.width, low(even_low, odd_low));
        put<kForm>(to + (k + 1) * at.width, high(even_low, odd_low));
        put<kForm>(to + (k + 2) * at.width, low(even_high, odd_high));
        put<kForm>(to + (k + 3) * at.width, high(even_high, odd_high));
      }
      for (; k < at.depth; ++k)
        put<kForm>(to + k * at.width, Floats{rows[0][k], rows[1][k], rows[2][k], rows[3][k]});
    }
    for (Index j = at.width; j < 2 * at.width && at.j + j < std::ssize(b.rows); ++j) {
      for (Index k = 0; k < at.depth; k += kLineFloats) fetch(row(j) + k);
    }
  }
};

using FillPanel = void (*)(double*, Factor, Place);

template <template <Form> class Way>
FillPanel filler(Form form) {
  if (form == Form::kPlain) return Way<Form::kPlain>::fill;
  return form == Form::kMagnitude ? Way<Form::kMagnitude>::fill : Way<Form::kSquare>::fill;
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

template <class ResultRow>
void run(const Product& p, const Factor& b, FillPanel fill_panel, const ResultRow& result_row) {
  alignas(64) double panel[kPanelDepth * kWidestPanel];
  for (Index band = 0; band < p.rows; band += kBandRows) {
    const Index band_end = std::min(p.rows, band + kBandRows);
    for (Index k = 0; k < p.depth; k += kPanelDepth) {
      Tile tile{p.left, panel, 0, std::min(kPanelDepth, p.depth - k), {}, p.adds || k > 0};
      for (Index j = 0; j < p.columns;) {
        const Tiling tiling = tiling_for(p.columns - j);
        fill_panel(panel, b, {k, tile.depth, j, tiling.width});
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

void load(Grid& to, const Factor& from) {
  to.reshape(std::ssize(from.rows), from.columns);
  const Place all{0, to.rows(), 0, to.pitch()};
  filler<Upright>(from.form)(to[0], from, all);
}

// A Grid's rows have room for whole vectors, so its tiles are seldom cut.
void multiply(Grid& product, const Grid& a, const Factor& b) {
  product.reshape(a.rows(), b.columns);
  run({{a[0], a.pitch(), 1}, a.rows(), a.columns(), round_up(b.columns, 4), false}, b,
      filler<Upright>(b.form), [&](Index i) { return product[i]; });
}

void multiply_transposed(Grid& product, const Grid& a, const Factor& b) {
  product.reshape(a.rows(), std::ssize(b.rows));
  run({{a[0], a.pitch(), 1}, a.rows(), a.columns(), round_up(product.columns(), 4), false}, b,
      filler<Transposed>(b.form), [&](Index i) { return product[i]; });
}

void add_transposed_product(double* sums, std::span<const Index> rows, const Grid& a, const Factor& b) {
  run({{a[0], 1, a.pitch()}, std::ssize(rows), a.rows(), b.columns, true}, b, filler<Upright>(b.form),
      [&](Index i) { return sums + rows[i] * b.columns; });
}

}  // namespace attncheck
