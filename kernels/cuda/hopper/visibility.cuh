// What a row may see, and from that, whether a tile is empty, partial or full.
#pragma once

#include <climits>

#include "kernels/cuda/hopper/pipeline.cuh"

namespace attncheck::kernels::cuda::hopper {

// Inclusive.
struct Interval {
  int first, last;
};

// Causality, the prefix, the window and kv_len together leave a row one interval of column positions.
// Neither end falls as the row's position rises. No interval holds -1, the position of padding.
template <bool kRowsAreQueries, class Call>
__device__ Interval visible_positions(const Call& call, int position, int kv_len) {
  int64_t first = 0;
  int64_t last = INT_MAX - 1;
  if constexpr (kRowsAreQueries) {
    const int64_t p = position + call.q_offset;
    last = int64_t{kv_len} - 1;
    if (call.causal != 0) last = min(last, max(p, call.prefix - 1));
    if (call.window_left >= 0) first = max(first, p - call.window_left);
    if (call.window_right >= 0) last = min(last, p + call.window_right);
  } else {
    const int64_t level = position - call.q_offset;  // the query that stands at this key
    if (call.causal != 0 && position >= call.prefix) first = max(first, level);
    if (call.window_right >= 0) first = max(first, level - call.window_right);
    if (call.window_left >= 0) last = min(last, level + call.window_left);
    if (position >= kv_len) first = INT_MAX;
  }
  return {static_cast<int>(min(first, int64_t{INT_MAX})), static_cast<int>(max(last, int64_t{-1}))};
}

// Where a batch's tile lies among an axis's extents, and, times the tile's length, among its tokens.
__device__ inline int64_t surveyed_tile(const Launch& launch, const Axis& axis, int batch, int tile) {
  return (launch.token_batches > 1 ? int64_t{batch} * axis.tiles : 0) + tile;
}

template <class C>
__device__ Extent extent_of(const Launch& launch, const Axis& axis, int batch, int tile) {
  if constexpr (C::kGeneral) return axis.extents[surveyed_tile(launch, axis, batch, tile)];
  return {tile * axis.tile, min((tile + 1) * axis.tile, axis.length) - 1, 0, 0, false};
}

// `any` may be true and `all` false in error: that costs time, and changes no result.
struct Coverage {
  bool any, all;
};

__device__ inline Coverage block_map_coverage(const attncheck_attention& call, int batch, int head,
                                              Interval queries, Interval keys) {
  Coverage coverage{false, true};
  for (int row = queries.first / call.block_q; row <= queries.last / call.block_q; ++row) {
    for (int column = keys.first / call.block_kv; column <= keys.last / call.block_kv; ++column) {
      const uint8_t kind =
          element<uint8_t>(call.block_map, offset_of(call.block_map, batch, head, row, column));
      coverage.any |= kind != ATTNCHECK_BLOCK_EMPTY;
      coverage.all &= kind == ATTNCHECK_BLOCK_FULL;
      if (coverage.any && !coverage.all) return coverage;
    }
  }
  return coverage;
}

template <class C>
__device__ Coverage tile_coverage(const Launch& launch, const Item& item, int query_head, int kv_len,
                                  int tile) {
  const Extent rows = extent_of<C>(launch, launch.rows, item.batch, item.first_row / C::kRows);
  const Extent columns = extent_of<C>(launch, launch.columns, item.batch, tile);
  const Interval low = visible_positions<C::kRowsAreQueries>(launch.call, rows.min_position, kv_len);
  const Interval high = visible_positions<C::kRowsAreQueries>(launch.call, rows.max_position, kv_len);
  const int first_column = tile * C::kColumns;

  Coverage coverage{};
  coverage.any = columns.max_position >= low.first && columns.min_position <= high.last &&
                 columns.max_segment >= rows.min_segment && columns.min_segment <= rows.max_segment &&
                 rows.max_position >= 0 && columns.max_position >= 0;
  coverage.all = columns.min_position >= high.first && columns.max_position <= low.last &&
                 columns.min_segment == rows.max_segment && columns.max_segment == rows.min_segment &&
                 !rows.has_padding && !columns.has_padding &&
                 first_column + C::kColumns <= launch.columns.length;
  // Rows past the last key enter dQ. Their K is zero, but unmasked, their dS could be infinite.
  if constexpr (C::kFused) coverage.all &= item.first_row + C::kRows <= launch.rows.length;
  if (!C::kGeneral || !coverage.any || launch.call.mask.rank == 0) return coverage;

  const Interval row_span{item.first_row, min(item.first_row + C::kRows, launch.rows.length) - 1};
  const Interval column_span{first_column, min(first_column + C::kColumns, launch.columns.length) - 1};
  const Coverage mask =
      block_map_coverage(launch.call, item.batch, query_head, C::kRowsAreQueries ? row_span : column_span,
                         C::kRowsAreQueries ? column_span : row_span);
  return {mask.any, coverage.all && mask.all};
}

}  // namespace attncheck::kernels::cuda::hopper
