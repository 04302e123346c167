#include "kernels/common/ragged.hpp"
#include "kernels/cuda/common/runtime.hpp"
#include "kernels/cuda/portable/serving.hpp"
#include "kernels/cuda/portable/tokens.cuh"
#include "kernels/sharded/sharded_tensor.hpp"

namespace attncheck::kernels::cuda::portable {
namespace {

using Call = attncheck_attention;

constexpr int kCopyThreads = 256;

// Launches one thread for each of `count` elements.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t count, const attncheck_context& context,
            const Arguments&... arguments) {
  if (count == 0) return;
  kernel<<<grid_of(ceil_div(count, kCopyThreads)), kCopyThreads, 0, stream_of(context)>>>(arguments...);
  check_launch("copying a serving call's tokens");
}

// The thread's element of a tensor with a batch row for each sequence.
struct OwnElement {
  int64_t sequence, head, row, channel;

  __device__ explicit OwnElement(const attncheck_tensor& dense) : sequence(thread_in_grid()) {
    channel = take_coordinate(sequence, dense.shape[3]);
    row = take_coordinate(sequence, dense.shape[2]);
    head = take_coordinate(sequence, dense.shape[1]);
  }

  __device__ int64_t offset_in(const attncheck_tensor& dense) const {
    return offset_of(dense, sequence, head, row, channel);
  }
};

__global__ void lengths_kernel(const __grid_constant__ Call call, const attncheck_tensor q_lens,
                               const attncheck_tensor kv_lens) {
  const int64_t sequence = thread_in_grid();
  if (sequence >= q_lens.shape[0]) return;
  element<int32_t>(q_lens, sequence) = static_cast<int32_t>(q_len_of(call, sequence));
  element<int32_t>(kv_lens, sequence) = static_cast<int32_t>(kv_len_of(call, sequence));
}

__global__ void gather_kernel(const __grid_constant__ Call call, Input input, const attncheck_tensor dense) {
  const OwnElement own(dense);
  if (own.sequence >= dense.shape[0]) return;
  store_float(dense, own.offset_in(dense),
              find_token(call, input, own.sequence, own.head, own.row).at(own.channel));
}

// `stored` is like Q for Input::kQ, and otherwise like dense or packed keys.
__global__ void scatter_kernel(const __grid_constant__ Call call, Input like, const attncheck_tensor stored,
                               const attncheck_tensor dense) {
  const OwnElement own(dense);
  if (own.sequence >= dense.shape[0]) return;
  const Span span = like == Input::kQ ? query_span(call, own.sequence) : key_span(call, own.sequence);
  if (own.row >= span.count) return;
  store_float(stored, offset_of(stored, span.batch, own.head, span.first + own.row, own.channel),
              load_float(dense, own.offset_in(dense)));
}

// `rows` gives the shape alone.
__global__ void append_kernel(const __grid_constant__ Call call, Input input, const attncheck_tensor rows) {
  const OwnElement own(rows);
  if (own.sequence >= rows.shape[0] || own.row >= q_len_of(call, own.sequence)) return;
  const attncheck_tensor& cache = input == Input::kK ? call.k : call.v;
  const attncheck_tensor& source = input == Input::kK ? call.k_new : call.v_new;
  const Place from = query_place(call, own.sequence, own.row);
  const Place to =
      key_place(call, own.sequence, kv_len_of(call, own.sequence) - q_len_of(call, own.sequence) + own.row);
  const StoredToken target = token_at(cache, input == Input::kK ? call.k_scale : call.v_scale, own.head, to);
  store_code(cache, target.start + own.channel * cache.stride[3],
             token_at(source, own.head, from).at(own.channel) / target.scale);
}

int64_t most_queries(const Call& call) {
  return present(call.cu_seqlens_q) ? std::min(call.max_q_len, call.q.shape[2]) : call.q.shape[2];
}

int64_t most_keys(const Call& call) {
  int64_t room = call.k.shape[2] * (is_paged(call) ? call.page_table.shape[1] : 1);
  if (present(call.k_new)) room += most_queries(call);
  return has_dense_keys(call) ? room : std::min(room, call.max_kv_len);
}

bool needs_padding(const Call& call) { return call.mesh > 1 && is_serving_call(call); }

// A call's sequences as rows of dense tensors, with zeros after each. The constructor only lays the workspace
// out, so it also measures it.
class Padded {
 public:
  Padded(const Call& call, const AttentionKernel& inner, Arena arena)
      : call_(with_broadcast_strides(call)), inner_(inner), dense_(without_storage(call)) {
    const int64_t batch = sequence_count(call);
    const auto pad = [&](attncheck_tensor& tensor, int64_t length, bool scaled) {
      if (!present(tensor)) return;
      const uint32_t dtype = scaled ? uint32_t{ATTNCHECK_FP32} : tensor.dtype;
      const int64_t heads = tensor.shape[1];
      tensor = tensor.rank == 3 ? arena.take(dtype, {batch, heads, length})
                                : arena.take(dtype, {batch, heads, length, tensor.shape[3]});
    };
    // The maxima may be loose, and must not take a sequence past the end of its mask, bias or segment ids.
    const bool bounds_queries = present(call.q_segments) || padded_q_len(call, 0) > 1;
    const bool bounds_keys = present(call.kv_segments) || present(call.mask) || present(call.bias);
    const int64_t queries = padded_q_len(call, bounds_queries ? 0 : most_queries(call));
    const int64_t keys = padded_kv_len(call, bounds_keys ? 0 : most_keys(call));
    pad(dense_.q, queries, has_scaled_queries(call));
    for (const auto member : {&Call::out, &Call::lse, &Call::d_out, &Call::d_lse, &Call::dq})
      pad(dense_.*member, queries, false);
    for (const auto member : {&Call::k, &Call::v, &Call::dk, &Call::dv})
      pad(dense_.*member, keys, has_scaled_keys(call));
    dense_.q_lens = arena.take(ATTNCHECK_INT32, {batch});
    dense_.kv_lens = arena.take(ATTNCHECK_INT32, {batch});
    scratch_bytes_ = inner.workspace_bytes(dense_);
    scratch_ = arena.take_bytes(scratch_bytes_);
    bytes_ = arena.used();
  }

  const Call& dense() const { return dense_; }
  size_t bytes() const { return bytes_; }

  void forward(attncheck_context& context) const {
    run(&AttentionKernel::forward, context);
    for (const auto result : {&Call::out, &Call::lse}) scatter(result, Input::kQ, context);
  }

  void backward(attncheck_context& context) const {
    for (const auto input : {&Call::out, &Call::lse, &Call::d_out, &Call::d_lse}) {
      if (!present(call_.*input)) continue;
      Call as_q = call_;
      as_q.q = as_token_rows(call_.*input);
      gather(as_q, Input::kQ, as_token_rows(dense_.*input), context);
    }
    run(&AttentionKernel::backward, context);
    scatter(&Call::dq, Input::kQ, context);
    scatter(&Call::dk, Input::kK, context);
    scatter(&Call::dv, Input::kV, context);
  }

 private:
  static void gather(const Call& call, Input input, const attncheck_tensor& to,
                     const attncheck_context& context) {
    launch(gather_kernel, element_count(to), context, call, input, to);
  }

  void scatter(attncheck_tensor Call::*result, Input like, const attncheck_context& context) const {
    if (!present(call_.*result)) return;
    const attncheck_tensor from = as_token_rows(dense_.*result);
    launch(scatter_kernel, element_count(from), context, call_, like, as_token_rows(call_.*result), from);
  }

  void run(decltype(&AttentionKernel::forward) pass, attncheck_context& context) const {
    launch(lengths_kernel, sequence_count(call_), context, call_, dense_.q_lens, dense_.kv_lens);
    gather(call_, Input::kQ, dense_.q, context);
    gather(call_, Input::kK, dense_.k, context);
    gather(call_, Input::kV, dense_.v, context);
    attncheck_context inner = context;
    inner.workspace = scratch_;
    inner.workspace_bytes = scratch_bytes_;
    (inner_.*pass)(dense_, inner);
    report_path(context, inner.path);
  }

  const Call call_;
  const AttentionKernel& inner_;
  Call dense_;
  void* scratch_ = nullptr;
  size_t scratch_bytes_ = 0, bytes_ = 0;
};

void append(const Call& call, Input input, const attncheck_context& context) {
  attncheck_tensor rows = input == Input::kK ? call.k_new : call.v_new;
  rows.shape[0] = sequence_count(call);
  rows.shape[2] = most_queries(call);
  launch(append_kernel, element_count(rows), context, with_broadcast_strides(call), input, rows);
}

}  // namespace

std::string Serving::refusal(const Call& call) const {
  if (!needs_padding(call)) return inner_->refusal(call);
  if (present(call.key_indices)) return "index lists cannot be split over a mesh";
  return inner_->refusal(Padded(call, *inner_, Arena()).dense());
}

size_t Serving::workspace_bytes(const Call& call) const {
  return needs_padding(call) ? Padded(call, *inner_, Arena()).bytes() : inner_->workspace_bytes(call);
}

void Serving::forward(const Call& call, attncheck_context& context) const {
  if (needs_padding(call)) {
    Padded(call, *inner_, Arena(context)).forward(context);
  } else {
    inner_->forward(call, context);
  }
  if (!appends_ || !present(call.k_new)) return;
  append(call, Input::kK, context);
  append(call, Input::kV, context);
}

void Serving::backward(const Call& call, attncheck_context& context) const {
  if (!needs_padding(call)) return inner_->backward(call, context);
  Padded(call, *inner_, Arena(context)).backward(context);
}

}  // namespace attncheck::kernels::cuda::portable
