#include "kernels/cuda/hopper/serving.hpp"

#include <algorithm>

#include "kernels/common/ragged.hpp"

namespace attncheck::kernels::cuda::hopper::serving {
namespace {

template <class... Tensors>
bool any_present(const Tensors&... tensors) {
  return (present(tensors) || ...);
}

bool scales_tokens(const attncheck_tensor& scales) {
  return present(scales) && (scales.shape[0] > 1 || scales.shape[2] > 1);
}

Sequences sequences_of(const attncheck_attention& call) {
  const auto limit = [](const attncheck_tensor& tensor, bool is_dense, int64_t longest) {
    return static_cast<int>(is_dense ? tensor.shape[2] : std::clamp<int64_t>(longest, 1, kSizeLimit));
  };
  const bool packed = present(call.cu_seqlens_q);
  const bool dense_keys = !any_present(call.cu_seqlens_k, call.page_table);
  return {.count = static_cast<int>(sequence_count(call)),
          .queries = {data_or_null<int32_t>(call.cu_seqlens_q), data_or_null<int32_t>(call.q_lens),
                      limit(call.q, !packed, call.max_q_len)},
          .keys = {data_or_null<int32_t>(call.cu_seqlens_k), data_or_null<int32_t>(call.kv_lens),
                   limit(call.k, dense_keys, call.max_kv_len)},
          .alike = !any_present(call.cu_seqlens_q, call.q_lens, call.cu_seqlens_k, call.kv_lens),
          .per_sequence = call.per_sequence != 0,
          // Only decode widens and scales a cache.
          .decode_queries = has_scaled_keys(call) ? INT32_MAX : decode::most_queries(call)};
}

std::string cache_refusal(const attncheck_attention& call) {
  if (call.k.dtype != call.v.dtype || (call.k.dtype != call.q.dtype && call.k.dtype != ATTNCHECK_E4M3))
    return "K and V must be in Q's type or in e4m3";
  if (present(call.q_scale) || scales_tokens(call.k_scale) || scales_tokens(call.v_scale))
    return "only K and V may have scales, for the tensor or for each head";
  // A pool cannot be copied: only its pages in use are sure to be memory.
  const bool in_place = present(call.page_table) || call.k.dtype == ATTNCHECK_E4M3;
  if (in_place && !(fits_tensor_map(call.k) && fits_tensor_map(call.v)))
    return "a paged or quantised cache must have contiguous, distinct rows of whole 16-byte vectors";
  return {};
}

}  // namespace

bool is_needed(const attncheck_attention& call) { return is_serving_call(call) || present(call.sinks); }

std::string refusal(const attncheck_attention& call) {
  if (any_present(call.key_indices, call.k_new)) return "there must be no key indices and no new keys";
  if (has_general_tensors(call) || call.out.dtype != call.q.dtype)
    return "a serving call must have no mask, bias, ALiBi, segments or shards";
  const Sequences sequences = sequences_of(call);
  if (sequences.count == 0) return "there must be a sequence";
  const int64_t rows = call.q.shape[1] * (call.q.shape[0] * call.q.shape[2] + sequences.count);
  if (rows >= kSizeLimit || sequences.keys.limit >= kSizeLimit)
    return "a serving call must have under 2^30 rows, and under 2^30 keys in a sequence";
  if (decode::longest_line(call, sequences, decode::tile_keys(kMaxHeadDim, false)) >= kSizeLimit)
    return "there must be under 2^30 tiles";
  return cache_refusal(call);
}

bool takes(const attncheck_attention& call, Batching batching) {
  if (is_needed(call)) return true;
  if (!refusal(call).empty()) return false;
  const bool few_queries = call.q.shape[2] <= kFewQueries;
  // The backward pass must meet the scores of the forward pass, and it has another tanh.
  if (present(call.d_out)) return few_queries && call.softcap == 0.0F;
  // Alone, a sequence of a ragged batch makes a dense call.
  return few_queries || batching == Batching::kInvariant;
}

Plan::Plan(attncheck_attention call, Batching batching, Arena& arena) {
  for (attncheck_tensor* input : {&call.q, &call.k, &call.v}) repacking_.add_input(*input, arena);
  repacking_.add_output(call.out, arena);
  const Sequences sequences = sequences_of(call);
  if (sequences.queries.limit > sequences.decode_queries) prefill_.emplace(call, sequences, arena);
  if (!prefill_ || any_present(call.cu_seqlens_q, call.q_lens))
    decode_.emplace(call, sequences, batching, arena);
}

// Decode reads nothing of prefill's, so it starts on each multiprocessor as that comes free.
void Plan::run(cudaStream_t stream) {
  repacking_.pack_inputs(stream);
  if (prefill_) prefill_->run(stream);
  if (decode_) decode_->run(prefill_.has_value(), stream);
  repacking_.unpack_outputs(stream);
}

}  // namespace attncheck::kernels::cuda::hopper::serving
