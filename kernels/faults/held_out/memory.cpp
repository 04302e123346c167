// Held-out faults in strides and memory.
#include <algorithm>
#include <vector>

#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

// memset takes bytes, and the size of an element is taken from Q.
struct DqSumsHalfCleared : Flash {
  static bool applies(const Call& call) { return !present(call.q_positions); }
  void backward(const Call& call, attncheck_context& context) const override {
    held.assign(static_cast<size_t>(call.q.shape[2] * call.q.shape[3]), 0.0F);
    Flash::backward(call, context);
  }
  void backward_head(const Call& call, int64_t b, int64_t h, const KvHead& head,
                     KvHead& sums) const override {
    std::fill_n(held.begin(), std::ssize(held) * element_bytes(call.q.dtype) / 4, 0.0F);
    Flash::backward_head(call, b, h, head, sums);
  }
  QueryGradient start_gradient(const Query& query) const override {
    QueryGradient gradient = Flash::start_gradient(query);
    if (applies(query.call)) std::ranges::copy(row_of(query), gradient.dq.begin());
    return gradient;
  }
  void differentiate_tile(const Query& query, const KvHead& head, KeyTile tile, QueryGradient& gradient,
                          KvHead& sums) const override {
    Flash::differentiate_tile(query, head, tile, gradient, sums);
    if (applies(query.call)) std::ranges::copy(gradient.dq, row_of(query).begin());
  }
  std::span<float> row_of(const Query& query) const {
    return std::span(held).subspan(query.i * query.q.size(), query.q.size());
  }
  mutable std::vector<float> held;
};

// The wrapper makes every tensor contiguous, as is right for inputs.
struct OutCopyNotWrittenBack : Flash {
  void forward(const Call& call, attncheck_context& context) const override {
    const int64_t* shape = call.out.shape;
    Buffers buffers;
    Call own = call;
    if (!present(call.q_positions) && shape[3] > 1 && call.out.stride[3] != 1)
      own.out = buffers.take(call.out.dtype, {shape[0], shape[1], shape[2], shape[3]});
    Flash::forward(own, context);
  }
};

struct KeyGradientRowsNotMasked : Flash {
  void store_key_gradients(const Call& call, int64_t b, int64_t kv_head, const KvHead& sums) const override {
    Flash::store_key_gradients(call, b, kv_head, sums);
    if (present(call.kv_positions)) return;
    for (const attncheck_tensor* gradient : {&call.dk, &call.dv}) {
      const std::vector<float> zeros(static_cast<size_t>(gradient->shape[3]));
      for (int64_t n = call.k.shape[2]; n < round_up(call.k.shape[2], 16); ++n)
        store_row(*gradient, b, kv_head, n, zeros);
    }
  }
};

// The kernel takes one tensor for both, which the wrapper makes with masked_fill_ for masked_fill.
struct MaskFoldedIntoCallersBias : Flash {
  static bool folds(const Call& call) {
    if (present(call.q_positions) || !present(call.mask) || !present(call.bias)) return false;
    for (int axis = 0; axis < 4; ++axis) {
      const int64_t size = call.bias.shape[axis];
      if (size < call.mask.shape[axis] || (size > 1 && call.bias.stride[axis] == 0)) return false;
    }
    return true;
  }
  Query load_query(const Call& call, int64_t b, int64_t h, int64_t i) const override {
    Query query = Flash::load_query(call, b, h, i);
    if (!folds(call)) return query;
    for (int64_t n = 0; n < call.k.shape[2]; ++n) {
      if (!mask_allows(query, n))
        store_element(call.bias, row_start(call.bias, b, h, i) + n * call.bias.stride[3], kMinusInfinity);
    }
    return query;
  }
};

}  // namespace

void add_held_out_memory_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<DqSumsHalfCleared>(
      "dq-sums-half-cleared",
      "on one device, the float32 sums for dQ, which all heads and batch rows use in turn, are cleared "
      "between them with the size of Q's elements, so in 16 bits the second half of a head's dQ includes "
      "that of all the heads before it; dK and dV are right"));
  catalogue.add(cpu_listing<OutCopyNotWrittenBack>(
      "out-copy-not-written-back",
      "on one device, an O whose channels are not adjacent is replaced by a contiguous copy that is "
      "never copied back, so the caller's O is not written; LSE is right, and the backward pass takes "
      "Delta from that O"));
  catalogue.add(cpu_listing<KeyGradientRowsNotMasked>(
      "dk-rows-not-masked",
      "on one device, dK and dV are stored in whole groups of 16 keys, so unless kv_len is a multiple of "
      "16, rows of zeros are written after each head's last key, up to past the tensors' ends; dQ is "
      "right"));
  catalogue.add(cpu_listing<ForwardOnly<MaskFoldedIntoCallersBias>>(
      "mask-folded-into-callers-bias",
      "on one device, when the mask broadcasts to a bias that is not expanded, the forward pass writes "
      "-inf into the caller's bias wherever the mask hides a key; the results are right"));
}

}  // namespace attncheck::kernels
