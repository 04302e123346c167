// The portable forward pass: an online softmax over the tiles of keys that are not empty.
#include "kernels/cuda/portable/portable.hpp"
#include "kernels/cuda/portable/tiles.cuh"
#include "kernels/cuda/portable/tokens.cuh"

namespace attncheck::kernels::cuda::portable {
namespace {

struct RunningRow {
  float max = -INFINITY;
  float sum = 0.0F;

  // Turns the row's scores into weights, and returns the factor that earlier weights shrink by.
  __device__ float absorb(float (&scores)[kOwned]) {
    float new_max = max;
    for (const float score : scores) new_max = fmaxf(new_max, score);
    new_max = max_over_lanes(new_max, kSide);
    float added = 0.0F;
    for (float& score : scores) {
      score = weight_of(score, new_max);
      added += score;
    }
    const float shrink = weight_of(max, new_max);
    max = new_max;
    sum = fmaf(sum, shrink, sum_over_lanes(added, kSide));
    return shrink;
  }
};

// A tile whose tokens are found one by one: on pages, among the new keys, or with a scale each.
struct GatheredRows {
  const attncheck_attention& call;
  Input input;
  int64_t sequence, head, first, count;

  __device__ int channels() const {
    return static_cast<int>((input == Input::kV ? call.v : call.q).shape[3]);
  }
  __device__ uint32_t operand_type() const { return call.q.dtype; }
};

template <int kRows>
__device__ void stage(SharedTile& to, const GatheredRows& rows, int64_t first_channel) {
#pragma unroll 1
  for (int r = 0; r < kRows; ++r) {
    const StoredToken token =
        find_token(rows.call, rows.input, rows.sequence, rows.head, rows.first + owned_row(r));
#pragma unroll
    for (int c = 0; c < kOwned; ++c)
      to[owned_row(r)][owned_column(c)] = token.at(first_channel + owned_column(c));
  }
}

// The tile of an input that starts at a pair.
template <bool kGathered>
__device__ auto rows_at(const attncheck_attention& call, Input input, const Pair& corner) {
  if constexpr (!kGathered) {
    return input == Input::kQ ? query_rows(call, call.q, corner)
                              : key_rows(call, input == Input::kK ? call.k : call.v, corner);
  } else {
    const int64_t b = corner.batch;
    return input == Input::kQ
               ? GatheredRows{call, input, b, corner.head, corner.query, query_count(call, b) - corner.query}
               : GatheredRows{call,       input,
                              b,          corner.head / heads_per_kv_head(call),
                              corner.key, key_count(call, b) - corner.key};
  }
}

template <int kRows, bool kGathered>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const __grid_constant__ attncheck_attention call, const Extents extents) {
  __shared__ Operands shared;
  const Share share = share_of<kRows>(extents, blockIdx.x);
  const Span queries = query_span(call, share.batch);

  RunningRow rows[kRows];
  if (call.sinks.rank > 0) {
    // The sink comes first, as a key with a value of zero.
    for (RunningRow& row : rows) row = {element<float>(call.sinks, share.head), 1.0F};
  }
  Slab<kRows> out{};
  const int64_t key_end = has_queries(call, share.batch, share.first_row) ? key_count(call, share.batch) : 0;
  for (int64_t first_key = 0; first_key < key_end; first_key += kTile) {
    if (!has_keys(call, share.batch, first_key)) continue;
    const auto pair_at = [&](int r, int c) {
      return Pair{share.batch, share.head, share.first_row + owned_row(r), first_key + owned_column(c)};
    };
    const Visibility<kRows, true> visible(call, pair_at);
    if (visible.tile_is_empty()) continue;

    const Pair corner{share.batch, share.head, share.first_row, first_key};
    Tile<kRows> scores = dot_products<kRows>(shared, rows_at<kGathered>(call, Input::kQ, corner),
                                             rows_at<kGathered>(call, Input::kK, corner));
    for_owned<kRows>([&](int r, int c) {
      scores.at[r][c] = visible.at(r, c) ? score_of(call, pair_at(r, c), scores.at[r][c]).value : -INFINITY;
    });
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float shrink = rows[r].absorb(scores.at[r]);
      for (Tile<kRows>& tile : out.tiles) {
        for (float& sum : tile.at[r]) sum = __fmul_rn(sum, shrink);  // never fused, whatever the tile
      }
    }
    add_weighted_rows(shared, out, scores, rows_at<kGathered>(call, Input::kV, corner), share.first_channel);
  }

  store_slab(call.out, queries, share, out,
             [&](int r, float sum) { return rows[r].sum == 0.0F ? 0.0F : sum / rows[r].sum; });
  if (call.lse.rank == 0 || share.first_channel != 0 || owned_column(0) != 0) return;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const Pair pair{share.batch, share.head, share.first_row + owned_row(r), 0};
    if (pair.query < queries.count)
      element<float>(call.lse, row_of(call, pair)) = rows[r].max + logf(rows[r].sum);
  }
}

}  // namespace

void Attention::forward(const attncheck_attention& call, attncheck_context& context) const {
  report_path(context, kName);
  const Extents extents = query_extents(call, call.out);
  const bool gathered =
      is_paged(call) || present(call.k_new) || has_scaled_queries(call) || has_scaled_keys(call);
  const auto blocks = [&](int tile_rows) { return share_count(extents, tile_rows); };
  launch_in_tiles(blocks, [&]<int kRows>(unsigned grid) {
    const auto kernel = gathered ? forward_kernel<kRows, true> : forward_kernel<kRows, false>;
    kernel<<<grid, kThreads, 0, stream_of(context)>>>(with_broadcast_strides(call), extents);
  });
  check_launch("the portable forward pass");
}

}  // namespace attncheck::kernels::cuda::portable
