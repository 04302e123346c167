// The portable forward pass: an online softmax over the tiles of keys that are not empty.
#include "kernels/cuda/portable/portable.hpp"
#include "kernels/cuda/portable/tiles.cuh"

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
    sum = sum * shrink + sum_over_lanes(added, kSide);
    return shrink;
  }
};

__global__ void __launch_bounds__(kThreads) forward_kernel(const __grid_constant__ attncheck_attention call) {
  __shared__ Operands shared;
  const Share share = share_of(call.out);
  const int64_t kv_head = share.head / heads_per_kv_head(call);
  const int64_t q_len = call.q.shape[2];
  const int64_t kv_len = call.k.shape[2];

  RunningRow rows[kOwned];
  if (call.sinks.rank > 0) {
    // The sink comes first, as a key with a value of zero.
    for (RunningRow& row : rows) row = {element<float>(call.sinks, share.head), 1.0F};
  }
  Slab out{};
  const int64_t key_end = has_tokens(call.q_positions, share.batch, share.first_row, q_len) ? kv_len : 0;
  for (int64_t first_key = 0; first_key < key_end; first_key += kTile) {
    if (!has_tokens(call.kv_positions, share.batch, first_key, kv_len)) continue;
    const auto pair_at = [&](int r, int c) {
      return Pair{share.batch, share.head, share.first_row + owned_row(r), first_key + owned_column(c)};
    };
    const Visibility<true> visible(call, pair_at);
    if (visible.tile_is_empty()) continue;

    Tile scores = dot_products(shared, {call.q, share.batch, share.head, share.first_row},
                               {call.k, share.batch, kv_head, first_key});
    for_owned([&](int r, int c) {
      scores.at[r][c] = visible.at(r, c) ? score_of(call, pair_at(r, c), scores.at[r][c]).value : -INFINITY;
    });
#pragma unroll
    for (int r = 0; r < kOwned; ++r) {
      const float shrink = rows[r].absorb(scores.at[r]);
      for (Tile& tile : out.tiles) {
        for (float& sum : tile.at[r]) sum *= shrink;
      }
    }
    add_weighted_rows(shared, out, scores, {call.v, share.batch, kv_head, first_key}, share.first_channel);
  }

  store_slab(call.out, share, out,
             [&](int r, float sum) { return rows[r].sum == 0.0F ? 0.0F : sum / rows[r].sum; });
  if (call.lse.rank == 0 || share.first_channel != 0 || owned_column(0) != 0) return;
#pragma unroll
  for (int r = 0; r < kOwned; ++r) {
    const Pair pair{share.batch, share.head, share.first_row + owned_row(r), 0};
    if (pair.query < q_len) element<float>(call.lse, row_of(call, pair)) = rows[r].max + logf(rows[r].sum);
  }
}

}  // namespace

void Attention::forward(const attncheck_attention& call, attncheck_context& context) const {
  report_path(context, kName);
  forward_kernel<<<share_count(call.out), kThreads, 0, stream_of(context)>>>(with_broadcast_strides(call));
  check_launch("the portable forward pass");
}

}  // namespace attncheck::kernels::cuda::portable
