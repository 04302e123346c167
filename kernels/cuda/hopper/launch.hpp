// What the host hands to the Hopper kernels, and the functions that launch them.
#pragma once

#include <attncheck/plugin.h>
#include <cuda.h>
#include <cuda_runtime_api.h>

#include "kernels/cuda/hopper/configs.hpp"

namespace attncheck::kernels::cuda::hopper {

constexpr int kStatisticsGranule = 32;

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
struct Schedule {
  unsigned items;
  unsigned first_section_heads, section_heads;
  unsigned* claimed;  // how many items were claimed; null if each block has only the item of its index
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
  // Whether q.k is scaled at once. Otherwise the scale, which is then positive, waits for the exponential.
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
void launch_statistics(const Launch& launch, const Target& target);
void launch_forward(const Launch& launch, const Target& target);
void launch_backward(const Launch& launch, const Target& target);
void launch_dq_rounding(const Launch& launch, const Target& target);

}  // namespace attncheck::kernels::cuda::hopper
