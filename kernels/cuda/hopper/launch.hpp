// What the host hands to the Hopper kernels, and the functions that launch them.
#pragma once

#include <attncheck/plugin.h>
#include <cuda.h>
#include <cuda_runtime_api.h>

#include "kernels/common/views.hpp"
#include "kernels/cuda/hopper/configs.hpp"
#include "kernels/cuda/hopper/sequences.hpp"

namespace attncheck::kernels::cuda::hopper {

constexpr int kStatisticsGranule = 32;
constexpr int64_t kSizeLimit = int64_t{1} << 30;      // keeps indices, and differences of them, within an int
constexpr int64_t kSectionBytes = int64_t{16} << 20;  // streamed operands that stay in L2 together

// Whether q.k is scaled at once. Otherwise the scale, which is then positive, waits for the exponential.
inline bool scales_first(const attncheck_attention& call) {
  const bool moderate = call.scale >= 0x1p-20F && call.scale <= 0x1p20F;
  return !moderate || call.softcap != 0.0F || present(call.bias);
}

// What only the general form reads.
inline bool has_general_tensors(const attncheck_attention& call) {
  return present(call.bias) || present(call.alibi_slopes) || present(call.mask) || present(call.q_segments) ||
         present(call.q_positions) || present(call.kv_positions);
}

struct Token {
  int position;  // -1 for padding, and past the end
  int segment;
};

// The ranges that one tile's tokens span. With nothing but padding, the ranges are empty.
struct Extent {
  int min_position, max_position;
  int min_segment, max_segment;
  bool has_padding;
};

// The rows or the columns of a pass.
struct Axis {
  int heads, length;
  int tile, tiles;
  // For general kernels only: [token_batches, tiles * tile] and [token_batches, tiles].
  Token* tokens;
  Extent* extents;
};

// For each query, [B, H, pitch]. Empty rows and the padding have an LSE of +inf, which makes P zero.
struct Statistics {
  float* lse;  // in base 2 for plain kernels
  float* minus_delta;
  int64_t pitch;  // a multiple of kStatisticsGranule
};

// An item is one tile of rows. Items go by sections of heads, and within a section the longest come first.
struct Sections {
  unsigned first_heads, heads;
};

struct Schedule {
  unsigned items;
  Sections sections;
  unsigned* claimed;  // how many items were claimed; null if each block has only the item of its index
};

// Stands for one of a sequence's tiles of rows, and so for an item of each head.
struct RowTile {
  Sequence sequence;
  int first, count;  // the sequence's entries in the list
  Sections sections;
};

// For the ragged form. A small kernel writes the list, and the number of items.
struct Ragged {
  Sequences sequences;
  Paging paging;
  RowTile* row_tiles;
  unsigned* items;
};

// The fused pass's running sums of dQ, by [B, H, tile of queries].
struct DqSums {
  float4* tiles;  // each 64 queries lie as a warpgroup's registers hold them
  int* turns;     // 1 + the last tile of keys that has added its share, or 0
};

struct Launch {
  // Q and dO where they are the rows or the columns, and K and V on the other side.
  CUtensorMap resident[2], streamed[2];
  attncheck_attention call;
  Axis rows, columns;
  int group;          // query heads for each KV head
  int token_batches;  // B where segments or positions differ by batch row, and otherwise 1
  Statistics statistics;
  DqSums dq_sums;
  Schedule schedule;
  Ragged ragged;
  bool scales_first;
  float alibi_unit;  // 1 / scale if the scale waits, and otherwise 1
  float inverse_softcap;
};

// Which compiled kernel runs, and where.
struct Target {
  Pass pass;
  int head_dim;
  Form form;
  int config;
  unsigned blocks;
  cudaStream_t stream;
};

void launch_token_survey(const Launch& launch, const Target& target);
void launch_row_tiles(const Launch& launch, const Target& target);
void launch_statistics(const Launch& launch, const Target& target);
void launch_forward(const Launch& launch, const Target& target);
void launch_backward(const Launch& launch, const Target& target);
void launch_dq_rounding(const Launch& launch, const Target& target);

}  // namespace attncheck::kernels::cuda::hopper
