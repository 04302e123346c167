#include "kernels/sharded/exchange.hpp"

#include <algorithm>
#include <utility>

namespace attncheck::kernels {

Exchange::Exchange(const Mesh& mesh, const Call& whole, Blocks q_blocks, Blocks kv_blocks, Arena& arena)
    : mesh_(mesh),
      mover_(mesh.mover()),
      whole_(whole),
      ranks_(whole.mesh),
      queries_(mesh, whole, whole.q.shape[2], q_blocks, arena),
      keys_(mesh, whole, whole.k.shape[2], kv_blocks, arena) {
  const auto shard = [&](const attncheck_tensor& tensor, const Split& split) {
    return ShardedTensor(arena, tensor, ranks_, split.slots());
  };
  q_ = shard(whole.q, queries_);
  q_segments_ = shard(whole.q_segments, queries_);
  out_ = shard(whole.out, queries_);
  lse_ = shard(whole.lse, queries_);
  d_out_ = shard(whole.d_out, queries_);
  d_lse_ = shard(whole.d_lse, queries_);
  dq_ = shard(whole.dq, queries_);
  k_ = shard(whole.k, keys_);
  v_ = shard(whole.v, keys_);
  kv_segments_ = shard(whole.kv_segments, keys_);
  dk_sum_ = shard(as_float32(whole.dk), keys_);
  dv_sum_ = shard(as_float32(whole.dv), keys_);
  if (present(whole.d_sinks)) d_sinks_ = arena.take(ATTNCHECK_FP32, {whole.d_sinks.shape[0]});
  d_bias_sum_ = take_like(arena, as_float32(whole.d_bias), whole.d_bias.shape[1], whole.q.shape[2]);
}

std::string Exchange::refusal() const {
  for (const Call& sample : samples_) {
    if (std::string reason = mesh_.local().refusal(sample); !reason.empty()) return reason;
  }
  return {};
}

void Exchange::forward(attncheck_context& context) {
  deal_inputs(context);
  attend();
  collect(whole_.out, out_, queries_);
  collect(whole_.lse, lse_, queries_);
}

void Exchange::backward(attncheck_context& context) {
  deal_inputs(context);
  deal(out_, whole_.out, queries_);
  deal(lse_, whole_.lse, queries_);
  deal(d_out_, whole_.d_out, queries_);
  deal(d_lse_, whole_.d_lse, queries_);
  mover_.zero(dk_sum_.all(), stream());
  mover_.zero(dv_sum_.all(), stream());
  if (present(whole_.d_sinks)) mover_.zero(whole_.d_sinks, stream());
  if (present(d_bias_sum_)) mover_.zero(d_bias_sum_, stream());
  differentiate();
  collect(whole_.dq, dq_, queries_);
  collect(whole_.dk, dk_sum_, keys_);
  collect(whole_.dv, dv_sum_, keys_);
  if (present(d_bias_sum_)) collect_d_bias();
}

// Where all queries share a row of the bias, the first row takes the sum.
void Exchange::collect_d_bias() const {
  const int64_t rows = whole_.d_bias.shape[2];
  const attncheck_tensor kept = slice(d_bias_sum_, 2, 0, rows);
  for (int64_t row = rows; row < d_bias_sum_.shape[2]; ++row)
    mover_.add(kept, slice(d_bias_sum_, 2, row, 1), stream());
  mover_.copy(whole_.d_bias, kept, stream());
}

void Exchange::deal_inputs(attncheck_context& context) {
  context_ = &context;
  queries_.upload(mover_, stream());
  keys_.upload(mover_, stream());
  deal(q_, whole_.q, queries_);
  deal(q_segments_, whole_.q_segments, queries_);
  deal(k_, whole_.k, keys_);
  deal(v_, whole_.v, keys_);
  deal(kv_segments_, whole_.kv_segments, keys_);
}

void Exchange::deal(const ShardedTensor& shards, const attncheck_tensor& whole, const Split& split) const {
  if (!present(whole)) return;
  mover_.zero(shards.all(), stream());
  mover_.gather(shards.all(), as_token_rows(whole), split.parts(split.tokens(), 0, ranks_), {}, stream());
}

// Undoes the order and trims both paddings.
void Exchange::collect(const attncheck_tensor& whole, const ShardedTensor& shards, const Split& split) const {
  if (!present(whole)) return;
  mover_.scatter(as_token_rows(whole), shards.all(), split.parts(split.destinations(), 0, ranks_), stream());
}

attncheck_attention Exchange::call_of(int64_t rank, int64_t count) const {
  Call call = whole_;
  call.mesh = 1;
  call.rank = static_cast<int32_t>(rank);
  call.ranks = whole_.mesh;
  call.q = q_.of(rank, count);
  call.sequences = static_cast<int32_t>(call.q.shape[0]);
  call.q_segments = as_segments(q_segments_.of(rank, count));
  call.q_positions = queries_.part(queries_.positions(), rank);
  call.q_valid = queries_.extent(rank).valid;
  call.out = out_.of(rank, count);
  call.lse = as_lse(lse_.of(rank, count));
  call.d_out = d_out_.of(rank, count);
  call.d_lse = as_lse(d_lse_.of(rank, count));
  call.dq = dq_.of(rank, count);
  call.d_sinks = d_sinks_;
  return call;
}

void Exchange::take_pairs(Arena& arena, const PairSizes& sizes) {
  const auto take = [&](const attncheck_tensor& like, int64_t height, int64_t width) {
    const int64_t batch = sizes.ranks > 1 ? sizes.ranks * whole_.q.shape[0] : like.shape[0];
    return arena.take(like.dtype, {batch, std::min(like.shape[1], sizes.heads), height, width});
  };
  if (present(whole_.bias)) bias_ = take(whole_.bias, sizes.rows, sizes.columns);
  if (present(d_bias_sum_)) d_bias_ = take(d_bias_sum_, sizes.rows, sizes.columns);
  if (!present(whole_.mask)) return;
  mask_ = take(whole_.mask, sizes.mask_rows, sizes.columns);
  block_map_ = take(whole_.mask, sizes.mask_rows / whole_.block_q, sizes.columns / whole_.block_kv);
}

void Exchange::take_shard_pairs(Arena& arena, int64_t columns, int64_t ranks) {
  const int64_t mask_rows = mesh_.mask_rows(queries_.local_length(), whole_.q.shape[2], whole_.block_q);
  take_pairs(arena,
             {whole_.q.shape[1], queries_.slots(), columns, std::max(mask_rows, queries_.slots()), ranks});
}

attncheck_attention Exchange::with_pairs(Call call) const {
  const int64_t heads = call.q.shape[1];
  const int64_t rows = call.q.shape[2];
  call.bias = dense_with_heads(bias_, heads);
  call.d_bias = dense_with_heads(d_bias_, heads);
  if (!present(mask_)) return call;
  call.mask = slice(dense_with_heads(mask_, heads), 2, 0, rows);
  call.block_map = dense_with_heads(block_map_, heads);
  // The kernel's grid follows the block map: one step for each of its rows.
  call.block_q = static_cast<int32_t>(ceil_div(rows, block_map_.shape[2]));
  return call;
}

void Exchange::deal_pairs(const Call& call, const attncheck_tensor& mask, const attncheck_tensor& bias,
                          const attncheck_tensor& rows, const attncheck_tensor& columns) const {
  if (present(bias)) {
    mover_.zero(call.bias, stream());
    mover_.gather(call.bias, bias, rows, columns, stream());
  }
  if (!present(mask)) return;
  attncheck_tensor padded = call.mask;
  padded.shape[2] = mask_.shape[2];
  mover_.zero(padded, stream());
  mover_.gather(call.mask, mask, rows, columns, stream());
  mover_.classify_blocks(call.block_map, padded, whole_.block_q, whole_.block_kv, stream());
}

void Exchange::add_d_bias(const Call& call, const attncheck_tensor& sums, const attncheck_tensor& rows,
                          const attncheck_tensor& columns) const {
  if (present(sums)) mover_.scatter_add(sums, call.d_bias, rows, columns, stream());
}

void Exchange::take_scratch(Arena& arena, std::vector<Call> samples) {
  samples_ = std::move(samples);
  for (const Call& sample : samples_)
    scratch_bytes_ = std::max(scratch_bytes_, mesh_.local().workspace_bytes(sample));
  scratch_ = arena.take_bytes(scratch_bytes_);
}

void Exchange::join(const attncheck_tensor& joined, const ShardedTensor& shards) const {
  if (shards) mover_.copy(shards.places_in(joined), shards.by_rank(), stream());
}

void Exchange::run(Pass pass, const Call& call) const {
  attncheck_context inner = *context_;
  inner.workspace = scratch_;
  inner.workspace_bytes = scratch_bytes_;
  (mesh_.local().*pass)(call, inner);
  report_path(*context_, inner.path);
}

void Exchange::add_d_sinks(const Call& call) const {
  if (present(call.d_sinks)) mover_.add(whole_.d_sinks, call.d_sinks, stream());
}

}  // namespace attncheck::kernels
