#include "kernels/cpu/serving.hpp"

#include "kernels/sharded/sharded_tensor.hpp"

namespace attncheck::kernels {
namespace {

std::span<float> float_row(const attncheck_tensor& dense, int64_t b, int64_t h, int64_t n) {
  return {static_cast<float*>(dense.data) + row_start(dense, b, h, n), static_cast<size_t>(dense.shape[3])};
}

// Like `tensor`, if that is present, with another batch and length.
attncheck_tensor take_padded(Buffers& buffers, const attncheck_tensor& tensor, uint32_t dtype, int64_t batch,
                             int64_t length) {
  if (!present(tensor)) return {};
  if (tensor.rank == 3) return buffers.take(dtype, {batch, tensor.shape[1], length});
  return buffers.take(dtype, {batch, tensor.shape[1], length, tensor.shape[3]});
}

}  // namespace

void* Buffers::take_bytes(size_t bytes) { return blocks_.emplace_back(bytes).data(); }

attncheck_tensor Buffers::take(uint32_t dtype, std::initializer_list<int64_t> shape) {
  Arena measured;
  attncheck_tensor tensor = measured.take(dtype, shape);
  tensor.data = take_bytes(measured.used());
  return tensor;
}

std::string Serving::refusal(const Call& call) const {
  return is_serving_call(call) ? "" : dense_->refusal(call);
}

// What a serving call needs depends on its lengths, which cannot be read yet. It comes from the heap.
size_t Serving::workspace_bytes(const Call& call) const {
  return is_serving_call(call) ? 0 : dense_->workspace_bytes(call);
}

void Serving::forward(const Call& call, attncheck_context& context) const {
  if (!is_serving_call(call)) return run(&AttentionKernel::forward, call, context);
  const std::vector<Sequence> sequences = plan(call);
  if (present(call.key_indices)) {
    // All at once, they would take a copy of the keys for each query.
    for (const Sequence& one : sequences) attend(call, {&one, 1}, context);
  } else {
    attend(call, sequences, context);
  }
  if (!appends_ || !present(call.k_new)) return;
  for (int64_t b = 0; b < sequence_count(call); ++b) append(call, b);
}

void Serving::attend(const Call& call, std::span<const Sequence> sequences,
                     attncheck_context& context) const {
  Buffers buffers;
  const Call dense = gather(call, sequences, buffers);
  run(&AttentionKernel::forward, dense, context);
  if (has_dense_queries(call)) return;
  for (int64_t b = 0; b < std::ssize(sequences); ++b) store_results(call, sequences[b], dense, b);
}

void Serving::backward(const Call& call, attncheck_context& context) const {
  if (!is_serving_call(call)) return run(&AttentionKernel::backward, call, context);
  const std::vector<Sequence> sequences = plan(call);
  Buffers buffers;
  const Call dense = gather(call, sequences, buffers);
  for (int64_t b = 0; b < std::ssize(sequences) && !has_dense_queries(call); ++b) {
    for (const auto input : {&Call::out, &Call::lse, &Call::d_out, &Call::d_lse})
      copy_tokens(dense.*input, {b, 0}, call.*input, sequences[b].queries, sequences[b].q_len);
  }
  run(&AttentionKernel::backward, dense, context);
  for (int64_t b = 0; b < std::ssize(sequences); ++b) store_gradients(call, sequences[b], dense, b);
}

void Serving::run(Pass pass, Call dense, attncheck_context& context) const {
  dense.mask = with_shared_axes(dense.mask);
  dense.bias = with_shared_axes(dense.bias);
  Buffers buffers;
  attncheck_context inner = context;
  if (is_serving_call(dense)) {
    inner.workspace_bytes = dense_->workspace_bytes(dense);
    inner.workspace = buffers.take_bytes(inner.workspace_bytes);
  }
  (*dense_.*pass)(dense, inner);
  report_path(context, inner.path);
}

attncheck_tensor Serving::with_shared_axes(const attncheck_tensor& pairs) const {
  return broadcastable(pairs);
}

Call Serving::gather(const Call& call, std::span<const Sequence> sequences, Buffers& buffers) const {
  const int64_t batch = std::ssize(sequences);
  Call dense = without_storage(call);
  dense.sequences = static_cast<int32_t>(batch);
  dense.q_lens = buffers.take(ATTNCHECK_INT32, {batch});
  dense.kv_lens = buffers.take(ATTNCHECK_INT32, {batch});
  int64_t queries = 0, keys = 0;
  for (int64_t b = 0; const Sequence& one : sequences) {
    static_cast<int32_t*>(dense.q_lens.data)[b] = static_cast<int32_t>(one.q_len);
    static_cast<int32_t*>(dense.kv_lens.data)[b++] = static_cast<int32_t>(one.kv_len);
    queries = std::max(queries, one.q_len);
    keys = std::max({keys, one.kv_len, std::ssize(one.cached)});
  }

  if (!has_dense_queries(call)) {
    queries = padded_q_len(call, queries);
    // P is rounded to Q's type, so Q keeps it if it can.
    dense.q = take_padded(buffers, call.q, has_scaled_queries(call) ? uint32_t{ATTNCHECK_FP32} : call.q.dtype,
                          batch, queries);
    for (const auto member : {&Call::out, &Call::lse, &Call::d_out, &Call::d_lse, &Call::dq})
      dense.*member = take_padded(buffers, call.*member, ATTNCHECK_FP32, batch, queries);
    for (int64_t b = 0; b < batch; ++b) load_queries(call, sequences[b], dense, b);
  }
  if (!has_dense_keys(call)) {
    for (const auto member : {&Call::k, &Call::v, &Call::dk, &Call::dv})
      dense.*member = take_padded(buffers, call.*member, ATTNCHECK_FP32, batch, padded_kv_len(call, keys));
    for (int64_t b = 0; b < batch; ++b) load_keys(call, sequences[b], dense, b);
  }
  return dense;
}

void Serving::load_queries(const Call& call, const Sequence& sequence, const Call& dense, int64_t b) const {
  std::vector<float> q(static_cast<size_t>(call.q.shape[3]));
  for (int64_t h = 0; h < call.q.shape[1]; ++h) {
    for (int64_t i = 0; i < sequence.q_len; ++i) {
      load_query(call, sequence.queries + i, h, q);
      store_token(dense.q, {b, i}, h, q);
    }
  }
}

void Serving::load_keys(const Call& call, const Sequence& sequence, const Call& dense, int64_t b) const {
  const int64_t first_new = present(call.k_new) ? sequence.kv_len - sequence.q_len : sequence.kv_len;
  for (int64_t h = 0; h < call.k.shape[1]; ++h) {
    for (int64_t n = 0; n < std::ssize(sequence.cached); ++n) {
      if (const std::optional<Place>& place = sequence.cached[n])
        load_cached(call, *place, h, float_row(dense.k, b, h, n), float_row(dense.v, b, h, n));
    }
    for (int64_t n = std::max<int64_t>(0, first_new); n < sequence.kv_len; ++n) {
      load_new(call, sequence.queries + (n - first_new), h, float_row(dense.k, b, h, n),
               float_row(dense.v, b, h, n));
    }
  }
}

void Serving::store_results(const Call& call, const Sequence& sequence, const Call& dense, int64_t b) const {
  copy_tokens(call.out, sequence.queries, dense.out, {b, 0}, sequence.q_len);
  copy_tokens(call.lse, sequence.queries, dense.lse, {b, 0}, sequence.q_len);
}

void Serving::store_gradients(const Call& call, const Sequence& sequence, const Call& dense,
                              int64_t b) const {
  if (!has_dense_queries(call)) copy_tokens(call.dq, sequence.queries, dense.dq, {b, 0}, sequence.q_len);
  if (has_dense_keys(call)) return;
  copy_tokens(call.dk, key_place(call, b, 0), dense.dk, {b, 0}, sequence.kv_len);
  copy_tokens(call.dv, key_place(call, b, 0), dense.dv, {b, 0}, sequence.kv_len);
}

void Serving::copy_tokens(const attncheck_tensor& to, Place to_first, const attncheck_tensor& from,
                          Place from_first, int64_t count) const {
  if (!present(to)) return;
  const attncheck_tensor target = as_token_rows(to), source = as_token_rows(from);
  std::vector<float> row(static_cast<size_t>(target.shape[3]));
  for (int64_t h = 0; h < target.shape[1]; ++h) {
    for (int64_t n = 0; n < count; ++n) {
      load_token(source, {}, from_first + n, h, row);
      store_token(target, to_first + n, h, row);
    }
  }
}

}  // namespace attncheck::kernels
