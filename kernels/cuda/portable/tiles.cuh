// Tiles of 64 columns spread over 16 x 16 threads, and the two matrix products that attention needs of them.
// The whole thread block calls each function here.
#pragma once

#include "kernels/common/ragged.hpp"
#include "kernels/cuda/common/pairs.cuh"
#include "kernels/cuda/common/runtime.hpp"

namespace attncheck::kernels::cuda::portable {

constexpr int kTile = 64;
constexpr int kSide = 16;  // the threads that share a row are half a warp
constexpr int kThreads = kSide * kSide;
constexpr int kOwned = kTile / kSide;
// A block accumulates one slab of its output's channels, so that any head dim fits in registers.
constexpr int kSlabTiles = 2;
constexpr int kSlab = kSlabTiles * kTile;

// A thread's share of a tile of kRows * kSide rows: element [r][c] is at owned_row(r), owned_column(c).
template <int kRows>
struct Tile {
  float at[kRows][kOwned];
};

template <int kRows>
struct Slab {
  Tile<kRows> tiles[kSlabTiles];
};

__device__ inline int owned_row(int r) { return r * kSide + static_cast<int>(threadIdx.x) / kSide; }
__device__ inline int owned_column(int c) { return c * kSide + static_cast<int>(threadIdx.x) % kSide; }

template <int kRows, class Body>
__device__ void for_owned(const Body& body) {
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int c = 0; c < kOwned; ++c) body(r, c);
  }
}

// A tile of consecutive tokens of one head. The sequence ends after `count` of them, which may be more or
// fewer.
struct Rows {
  const attncheck_tensor& tensor;
  int64_t batch, head, first, count;

  __device__ int channels() const { return static_cast<int>(tensor.shape[3]); }
  __device__ uint32_t operand_type() const { return tensor.dtype; }
};

// The tile of a sequence's queries that starts at a pair, in Q or a tensor like it.
__device__ inline Rows query_rows(const attncheck_attention& call, const attncheck_tensor& tensor,
                                  const Pair& corner) {
  const Span span = query_span(call, corner.batch);
  return {tensor, span.batch, corner.head, span.first + corner.query,
          query_count(call, corner.batch) - corner.query};
}

// The same for dense or packed keys.
__device__ inline Rows key_rows(const attncheck_attention& call, const attncheck_tensor& tensor,
                                const Pair& corner) {
  const Span span = key_span(call, corner.batch);
  return {tensor, span.batch, corner.head / heads_per_kv_head(call), span.first + corner.key,
          key_count(call, corner.batch) - corner.key};
}

// An output with each sequence padded to the longest that it may have.
struct Extents {
  int64_t sequences, heads, rows, channels;
};

inline Extents query_extents(const attncheck_attention& call, const attncheck_tensor& output) {
  const int64_t* shape = output.shape;
  if (present(call.key_indices)) return {shape[0] * shape[2], shape[1], 1, shape[3]};
  const int64_t rows = present(call.cu_seqlens_q) ? std::min(call.max_q_len, shape[2]) : shape[2];
  return {sequence_count(call), shape[1], rows, shape[3]};
}

inline Extents key_extents(const attncheck_attention& call, const attncheck_tensor& output) {
  const int64_t* shape = output.shape;
  const int64_t rows = present(call.cu_seqlens_k) ? std::min(call.max_kv_len, shape[2]) : shape[2];
  return {sequence_count(call), shape[1], rows, shape[3]};
}

// The rows and the slab of one sequence's output that one block writes.
struct Share {
  int64_t batch, head, first_row, first_channel;
};

inline int64_t share_count(const Extents& output, int tile_rows) {
  return output.sequences * output.heads * ceil_div(output.rows, tile_rows) *
         ceil_div(output.channels, kSlab);
}

template <int kRows>
__device__ Share share_of(const Extents& output, int64_t index) {
  constexpr int kTileRows = kRows * kSide;
  const int64_t slab = take_coordinate(index, (output.channels + kSlab - 1) / kSlab);
  const int64_t tile = take_coordinate(index, (output.rows + kTileRows - 1) / kTileRows);
  const int64_t head = take_coordinate(index, output.heads);
  return {index, head, tile * kTileRows, slab * kSlab};
}

// Calls launch.operator()<kRows>(grid), where blocks(tile_rows) is the size of that grid. A low tile takes
// over half less time, so it serves unless there would be too many. A row gets the same bits in either.
template <class Blocks, class Launch>
void launch_in_tiles(const Blocks& blocks, const Launch& launch) {
  const int64_t low = blocks(kSide), square = blocks(kTile);
  if (square == 0) return;
  if (low <= 2 * std::max<int64_t>(square, device_attribute(cudaDevAttrMultiProcessorCount))) {
    launch.template operator()<1>(grid_of(low));
  } else {
    launch.template operator()<kOwned>(grid_of(square));
  }
}

using SharedTile = float[kTile][kTile + 1];  // the odd pitch keeps a column's elements in separate banks

struct Operands {
  SharedTile left, right;
};

// Zeros stand in past the last token and the last channel.
template <int kRows>
__device__ void stage(SharedTile& to, const Rows& rows, int64_t first_channel) {
  with_element_type(rows.tensor.dtype, [&]<class Element>() {
    // All loads start before the first store, so their latencies overlap.
    Element loaded[kRows][kOwned];
    for_owned<kRows>([&](int r, int c) {
      const int64_t row = rows.first + owned_row(r);
      const int64_t channel = first_channel + owned_column(c);
      loaded[r][c] = static_cast<Element>(0.0F);
      if (owned_row(r) < rows.count && channel < rows.tensor.shape[3])
        loaded[r][c] =
            element<Element>(rows.tensor, offset_of(rows.tensor, rows.batch, rows.head, row, channel));
    });
    for_owned<kRows>(
        [&](int r, int c) { to[owned_row(r)][owned_column(c)] = static_cast<float>(loaded[r][c]); });
  });
}

// left @ right', over all channels.
template <int kRows, class AnyRows>
__device__ Tile<kRows> dot_products(Operands& shared, const AnyRows& left, const AnyRows& right) {
  Tile<kRows> dots{};
  const int channels = left.channels();
  for (int first = 0; first < channels; first += kTile) {
    stage<kRows>(shared.left, left, first);
    stage<kOwned>(shared.right, right, first);
    __syncthreads();
    for (int i = 0; i < min(kTile, channels - first); ++i) {
      for_owned<kRows>([&](int r, int c) {
        dots.at[r][c] = fmaf(shared.left[owned_row(r)][i], shared.right[owned_column(c)][i], dots.at[r][c]);
      });
    }
    __syncthreads();
  }
  return dots;
}

// sums += weights @ rows, with the weights rounded to the rows' type as a tensor core would need them.
template <int kRows, class AnyRows>
__device__ void add_weighted_rows(Operands& shared, Slab<kRows>& sums, const Tile<kRows>& weights,
                                  const AnyRows& rows, int64_t first_channel) {
  for_owned<kRows>([&](int r, int c) {
    shared.left[owned_row(r)][owned_column(c)] = round_to(rows.operand_type(), weights.at[r][c]);
  });
  const int count = static_cast<int>(min(int64_t{kTile}, rows.count));
#pragma unroll
  for (int part = 0; part < kSlabTiles; ++part) {
    if (first_channel + part * kTile >= rows.channels()) break;
    stage<kOwned>(shared.right, rows, first_channel + part * kTile);
    __syncthreads();
    Tile<kRows> product{};  // summed apart, which keeps the error of a long row small
    for (int i = 0; i < count; ++i) {
      for_owned<kRows>([&](int r, int c) {
        product.at[r][c] =
            fmaf(shared.left[owned_row(r)][i], shared.right[i][owned_column(c)], product.at[r][c]);
      });
    }
    for_owned<kRows>([&](int r, int c) { sums.tiles[part].at[r][c] += product.at[r][c]; });
    __syncthreads();
  }
}

// Stores finish(r, sum) for each sum that lies inside the sequence's span of the output.
template <int kRows, class Finish>
__device__ void store_slab(const attncheck_tensor& output, const Span& span, const Share& share,
                           const Slab<kRows>& sums, const Finish& finish) {
#pragma unroll
  for (int part = 0; part < kSlabTiles; ++part) {
    for_owned<kRows>([&](int r, int c) {
      const int64_t row = share.first_row + owned_row(r);
      const int64_t channel = share.first_channel + part * kTile + owned_column(c);
      if (row >= span.count || channel >= output.shape[3]) return;
      store_float(output, offset_of(output, span.batch, share.head, span.first + row, channel),
                  finish(r, sums.tiles[part].at[r][c]));
    });
  }
}

// Whether the tile of tokens from `first` holds more than padding.
__device__ inline bool has_queries(const attncheck_attention& call, int64_t batch, int64_t first) {
  return __syncthreads_or(query_position(call, {batch, 0, first + threadIdx.x % kTile, 0}) >= 0) != 0;
}

__device__ inline bool has_keys(const attncheck_attention& call, int64_t batch, int64_t first) {
  return __syncthreads_or(key_position(call, {batch, 0, 0, first + threadIdx.x % kTile}) >= 0) != 0;
}

// Which of a thread's pairs are visible.
template <int kRows, bool kRowsAreQueries>
class Visibility {
 public:
  template <class PairAt>
  __device__ Visibility(const attncheck_attention& call, const PairAt& pair_at) {
    // The diagonal has each of the thread's queries and keys once.
    Reach reaches[kOwned];
    Key keys[kOwned];
#pragma unroll
    for (int n = 0; n < kOwned; ++n) {
      if (n < kRows || !kRowsAreQueries) reaches[n] = reach_of(call, pair_at(n, n));
      if (n < kRows || kRowsAreQueries) keys[n] = key_of(call, pair_at(n, n));
    }
    for_owned<kRows>([&](int r, int c) {
      if (kRowsAreQueries ? keys[c].is_in(reaches[r]) : keys[r].is_in(reaches[c]))
        bits_ |= 1U << (r * kOwned + c);
    });
    if (call.mask.rank == 0 && call.block_map.rank == 0) return;
#pragma unroll 1
    for (int bit = 0; bit < kRows * kOwned; ++bit) {
      if ((bits_ >> bit & 1U) != 0 && !mask_allows(call, pair_at(bit / kOwned, bit % kOwned)))
        bits_ ^= 1U << bit;
    }
  }

  __device__ bool at(int r, int c) const { return (bits_ >> (r * kOwned + c) & 1U) != 0; }
  __device__ bool tile_is_empty() const { return __syncthreads_or(static_cast<int>(bits_)) == 0; }

 private:
  unsigned bits_ = 0;
};

}  // namespace attncheck::kernels::cuda::portable
