// The portable backward pass. A block owns some rows of one gradient, and walks
// the other axis in order: the scores are computed three times, and no sum depends on timing.
#include "kernels/common/arena.hpp"
#include "kernels/cuda/portable/portable.hpp"
#include "kernels/cuda/portable/tiles.cuh"

namespace attncheck::kernels::cuda::portable {
namespace {

enum class Gradient { kQ, kK, kV, kBias };

// delta = rowsum(dO * O) - d_lse, one warp for each query.
__global__ void delta_kernel(const attncheck_tensor out, const attncheck_tensor d_out,
                             const attncheck_tensor d_lse, float* deltas) {
  const int64_t row = thread_in_grid() / kWarpSize;
  int64_t batch = row;
  const int64_t query = take_coordinate(batch, out.shape[2]);
  const int64_t head = take_coordinate(batch, out.shape[1]);
  if (batch >= out.shape[0]) return;
  float delta = 0.0F;
  for (int64_t channel = threadIdx.x % kWarpSize; channel < out.shape[3]; channel += kWarpSize) {
    delta += load_float(out, offset_of(out, batch, head, query, channel)) *
             load_float(d_out, offset_of(d_out, batch, head, query, channel));
  }
  delta = sum_over_lanes(delta, kWarpSize);
  if (d_lse.rank > 0) delta -= element<float>(d_lse, row);
  if (threadIdx.x % kWarpSize == 0) deltas[row] = delta;
}

// d_sinks = -sum(P[sink] * delta), one block for each head.
__global__ void sink_gradient_kernel(const __grid_constant__ attncheck_attention call, const Extents queries,
                                     const float* deltas) {
  __shared__ float by_warp[kThreads / kWarpSize];
  const int64_t head = blockIdx.x;
  const float sink = element<float>(call.sinks, head);
  float sum = 0.0F;
  for (int64_t n = threadIdx.x; n < queries.sequences * queries.rows; n += kThreads) {
    const Pair pair{n / queries.rows, head, n % queries.rows, 0};
    if (query_position(call, pair) < 0) continue;  // padding's LSE may be anything
    const int64_t row = row_of(call, pair);
    sum -= expf(sink - element<float>(call.lse, row)) * deltas[row];
  }
  sum = sum_over_lanes(sum, kWarpSize);
  if (threadIdx.x % kWarpSize == 0) by_warp[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  float total = 0.0F;
  for (const float part : by_warp) total += part;
  element<float>(call.d_sinks, head) = total;
}

// Adds what one tile of pairs, from `corner` on, gives to the gradient. For dK and dV its rows are keys.
// `sums` is a Slab, or for d_bias a Tile.
template <int kRows, Gradient kGradient, class Sums>
__device__ void add_tile(const attncheck_attention& call, const float* deltas, Operands& shared, Sums& sums,
                         const Pair& corner, [[maybe_unused]] int64_t first_channel) {
  constexpr bool kRowsAreQueries = kGradient == Gradient::kQ || kGradient == Gradient::kBias;
  const auto pair_at = [&](int r, int c) {
    return Pair{corner.batch, corner.head, corner.query + (kRowsAreQueries ? owned_row(r) : owned_column(c)),
                corner.key + (kRowsAreQueries ? owned_column(c) : owned_row(r))};
  };
  const Visibility<kRows, kRowsAreQueries> visible(call, pair_at);
  if (visible.tile_is_empty()) return;

  const Rows q = query_rows(call, call.q, corner);
  const Rows d_out = query_rows(call, call.d_out, corner);
  const Rows k = key_rows(call, call.k, corner);
  const Rows v = key_rows(call, call.v, corner);
  const Tile<kRows> dots =
      kRowsAreQueries ? dot_products<kRows>(shared, q, k) : dot_products<kRows>(shared, k, q);
  Tile<kRows> d_p{};
  if constexpr (kRowsAreQueries) d_p = dot_products<kRows>(shared, d_out, v);
  if constexpr (kGradient == Gradient::kK) d_p = dot_products<kRows>(shared, v, d_out);

  Tile<kRows> weights{};  // P for dV, and otherwise dS
  for_owned<kRows>([&](int r, int c) {
    if (!visible.at(r, c)) return;
    const int64_t row = row_of(call, pair_at(r, c));
    const Score score = score_of(call, pair_at(r, c), dots.at[r][c]);
    const float p = weight_of(score.value, element<float>(call.lse, row));
    const float slope =
        kGradient == Gradient::kBias ? 1.0F : score.cap_slope;  // the bias follows the softcap
    weights.at[r][c] = kGradient == Gradient::kV ? p : p * (d_p.at[r][c] - deltas[row]) * slope;
  });
  if constexpr (kGradient == Gradient::kBias) {
    for_owned<kRows>([&](int r, int c) { sums.at[r][c] += weights.at[r][c]; });
  } else {
    add_weighted_rows(shared, sums, weights, kRowsAreQueries ? k : (kGradient == Gradient::kK ? q : d_out),
                      first_channel);
  }
}

template <int kRows, Gradient kGradient>
__device__ void write_share(const attncheck_attention& call, const attncheck_tensor& gradient,
                            const Share& share, const float* deltas, Operands& shared) {
  const int64_t q_len = query_count(call, share.batch);
  const int64_t kv_len = key_count(call, share.batch);

  Slab<kRows> sums{};
  if constexpr (kGradient == Gradient::kQ) {
    const int64_t key_end = has_queries(call, share.batch, share.first_row) ? kv_len : 0;
    for (int64_t key = 0; key < key_end; key += kTile) {
      if (!has_keys(call, share.batch, key)) continue;
      add_tile<kRows, kGradient>(call, deltas, shared, sums, {share.batch, share.head, share.first_row, key},
                                 share.first_channel);
    }
  } else {
    const int64_t group = heads_per_kv_head(call);
    const int64_t query_end = has_keys(call, share.batch, share.first_row) ? q_len : 0;
    for (int64_t query = 0; query < query_end; query += kTile) {
      if (!has_queries(call, share.batch, query)) continue;
      for (int64_t head = share.head * group; head < (share.head + 1) * group; ++head) {
        add_tile<kRows, kGradient>(call, deltas, shared, sums, {share.batch, head, query, share.first_row},
                                   share.first_channel);
      }
    }
  }
  const float factor = kGradient == Gradient::kV ? 1.0F : call.scale;
  const Span span = kGradient == Gradient::kQ ? query_span(call, share.batch) : key_span(call, share.batch);
  store_slab(gradient, span, share, sums, [&](int /*r*/, float sum) { return factor * sum; });
}

// One launch has the blocks of dQ, dK and dV in turn, so that they run side by side.
struct Gradients {
  Extents q, k, v;
  int64_t first_of_k = 0, first_of_v = 0;
};

template <int kRows>
__global__ void __launch_bounds__(kThreads) gradient_kernel(const __grid_constant__ attncheck_attention call,
                                                            const Gradients all, const float* deltas) {
  __shared__ Operands shared;
  const int64_t block = blockIdx.x;
  if (block < all.first_of_k) {
    write_share<kRows, Gradient::kQ>(call, call.dq, share_of<kRows>(all.q, block), deltas, shared);
  } else if (block < all.first_of_v) {
    write_share<kRows, Gradient::kK>(call, call.dk, share_of<kRows>(all.k, block - all.first_of_k), deltas,
                                     shared);
  } else {
    write_share<kRows, Gradient::kV>(call, call.dv, share_of<kRows>(all.v, block - all.first_of_v), deltas,
                                     shared);
  }
}

// Leaves the sum of the tile's rows in its first.
template <int kRows>
__device__ void sum_rows(Operands& shared, Tile<kRows>& tile) {
  for_owned<kRows>([&](int r, int c) { shared.left[owned_row(r)][owned_column(c)] = tile.at[r][c]; });
  __syncthreads();
  if (owned_row(0) != 0) return;
  for (int row = 1; row < kRows * kSide; ++row) {
#pragma unroll
    for (int c = 0; c < kOwned; ++c) tile.at[0][c] += shared.left[row][owned_column(c)];
  }
}

// A block owns one tile of d_bias, and walks the batch rows, heads and queries that share it.
template <int kRows>
__global__ void __launch_bounds__(kThreads)
    bias_gradient_kernel(const __grid_constant__ attncheck_attention call, const Extents queries,
                         const float* deltas) {
  __shared__ Operands shared;
  const attncheck_tensor& d_bias = call.d_bias;
  constexpr int kTileRows = kRows * kSide;
  int64_t batch = blockIdx.x;
  const int64_t first_key = take_coordinate(batch, (d_bias.shape[3] + kTile - 1) / kTile) * kTile;
  const int64_t first_query =
      take_coordinate(batch, (d_bias.shape[2] + kTileRows - 1) / kTileRows) * kTileRows;
  const int64_t head = take_coordinate(batch, d_bias.shape[1]);

  Tile<kRows> sums{};
  // An axis of d_bias is whole or of size 1, so each loop takes one step or all.
  const bool shares_row = d_bias.shape[2] == 1;
  const int64_t query_end = shares_row ? queries.rows : first_query + 1;
  for (int64_t b = batch; b < queries.sequences; b += d_bias.shape[0]) {
    for (int64_t h = head; h < queries.heads; h += d_bias.shape[1]) {
      for (int64_t query = first_query; query < query_end; query += kTileRows)
        add_tile<kRows, Gradient::kBias>(call, deltas, shared, sums, {b, h, query, first_key}, 0);
    }
  }
  if (shares_row) sum_rows(shared, sums);
  for_owned<kRows>([&](int r, int c) {
    const int64_t query = first_query + owned_row(r);
    const int64_t key = first_key + owned_column(c);
    if (query < d_bias.shape[2] && key < d_bias.shape[3])
      store_float(d_bias, offset_of(d_bias, batch, head, query, key), sums.at[r][c]);
  });
}

void launch_gradients(const attncheck_attention& call, const float* deltas, cudaStream_t stream) {
  Gradients all{query_extents(call, call.dq), key_extents(call, call.dk), key_extents(call, call.dv)};
  const auto blocks = [&](int tile_rows) {
    return share_count(all.q, tile_rows) + share_count(all.k, tile_rows) + share_count(all.v, tile_rows);
  };
  launch_in_tiles(blocks, [&]<int kRows>(unsigned grid) {
    all.first_of_k = share_count(all.q, kRows * kSide);
    all.first_of_v = all.first_of_k + share_count(all.k, kRows * kSide);
    gradient_kernel<kRows><<<grid, kThreads, 0, stream>>>(call, all, deltas);
  });
  check_launch("the portable backward pass");
}

int64_t row_count(const attncheck_attention& call) {
  return call.q.shape[0] * call.q.shape[1] * call.q.shape[2];
}

float* take_deltas(Arena& arena, const attncheck_attention& call) {
  return static_cast<float*>(arena.take(ATTNCHECK_FP32, {row_count(call)}).data);
}

}  // namespace

size_t Attention::workspace_bytes(const attncheck_attention& call) const {
  Arena arena;
  if (present(call.d_out)) take_deltas(arena, call);
  return arena.used();
}

void Attention::backward(const attncheck_attention& call, attncheck_context& context) const {
  report_path(context, kName);
  const cudaStream_t stream = stream_of(context);
  Arena arena(context);
  float* deltas = take_deltas(arena, call);
  const unsigned blocks = grid_of(ceil_div(row_count(call), kThreads / kWarpSize));
  if (blocks > 0) delta_kernel<<<blocks, kThreads, 0, stream>>>(call.out, call.d_out, call.d_lse, deltas);
  check_launch("the portable delta pass");

  const attncheck_attention on_device = with_broadcast_strides(call);
  launch_gradients(on_device, deltas, stream);
  const Extents queries = query_extents(call, call.dq);
  if (present(call.d_sinks)) {
    sink_gradient_kernel<<<grid_of(call.q.shape[1]), kThreads, 0, stream>>>(on_device, queries, deltas);
    check_launch("the portable pass for d_sinks");
  }
  if (present(call.d_bias)) {
    const int64_t* shape = call.d_bias.shape;
    const auto tiles = [&](int tile_rows) {
      return shape[0] * shape[1] * ceil_div(shape[2], tile_rows) * ceil_div(shape[3], kTile);
    };
    launch_in_tiles(tiles, [&]<int kRows>(unsigned grid) {
      bias_gradient_kernel<kRows><<<grid, kThreads, 0, stream>>>(on_device, queries, deltas);
    });
    check_launch("the portable pass for d_bias");
  }
}

}  // namespace attncheck::kernels::cuda::portable
