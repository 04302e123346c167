// Memory that is read or written though it should not be, and memory that should be written and is not.
#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "kernels/faults/faults.hpp"

namespace attncheck::kernels {
namespace {

struct ReadsPastEnd : Flash {
  void attend_tile(const Query& query, const KvHead& head, KeyTile tile, std::vector<float>& scores,
                   Running& running) const override {
    Flash::attend_tile(query, head, tile, scores, running);
    std::vector<float> row(running.out.size());
    for (int64_t n = tile.end; n < round_up(tile.end, 4); ++n) {
      load_row(query.call.v, query.b, kv_head_of(query.call, query.h), n, row);
      add_scaled(running.out, 0, row);
    }
  }
};

struct DiscardedOverRead : Flash {
  void load_row(const attncheck_tensor& tensor, int64_t b, int64_t h, int64_t i,
                std::span<float> row) const override {
    std::vector<float> vectors(tensor.stride[3] == 1 ? static_cast<size_t>(round_up(std::ssize(row), 8))
                                                     : row.size());
    Flash::load_row(tensor, b, h, i, vectors);
    std::copy_n(vectors.begin(), row.size(), row.begin());
  }
};

struct WritesPastRow : Flash {
  void store_row(const attncheck_tensor& tensor, int64_t b, int64_t h, int64_t i,
                 std::span<const float> row) const override {
    std::vector<float> vectors(row.begin(), row.end());
    if (tensor.stride[3] == 1) vectors.resize(static_cast<size_t>(round_up(std::ssize(row), 4)));
    Flash::store_row(tensor, b, h, i, vectors);
  }
};

// The next head's rows are written later, so only the end of the tensor shows it.
struct LseWrittenPastEnd : Flash {
  void forward_head(const Call& call, int64_t b, int64_t h) const override {
    Flash::forward_head(call, b, h);
    if (!present(call.lse)) return;
    for (int64_t i = call.q.shape[2]; i < round_up(call.q.shape[2], 4); ++i)
      store_element(call.lse, row_start(call.lse, b, h, i), kMinusInfinity);
  }
};

struct HiddenValuesZeroedInPlace : Flash {
  KvHead load_kv_head(const Call& call, int64_t b, int64_t kv_head) const override {
    if (present(call.kv_lens) && !present(call.kv_positions)) {
      const std::vector<float> zeros(static_cast<size_t>(call.v.shape[3]));
      for (int64_t n = integer_at(call.kv_lens, b); n < call.v.shape[2]; ++n)
        store_row(call.v, b, kv_head, n, zeros);
    }
    return Flash::load_kv_head(call, b, kv_head);
  }
};

struct DeltaStoredOverLse : Flash {
  QueryGradient start_gradient(const Query& query) const override {
    QueryGradient gradient = Flash::start_gradient(query);
    store_element(query.call.lse, row_start(query.call.lse, query.b, query.h, query.i), gradient.delta);
    return gradient;
  }
};

// dQ is summed in float32 in the workspace, and then converted.
struct DqInWorkspace : Flash {
  virtual int64_t rows_to_reserve(const Call& call) const { return call.q.shape[2]; }
  virtual void clear(std::span<float> row) const { std::ranges::fill(row, 0.0F); }

  size_t workspace_bytes(const Call& call) const override {
    return present(call.dq) ? static_cast<size_t>(rows_to_reserve(call) * call.q.shape[3]) * sizeof(float)
                            : 0;
  }
  void backward(const Call& call, attncheck_context& context) const override {
    workspace = static_cast<float*>(context.workspace);
    Flash::backward(call, context);
  }
  void backward_queries(const Call& call, int64_t b, int64_t h, int64_t first, int64_t end,
                        const KvHead& head, KvHead& sums) const override {
    for (int64_t i = first; i < end; ++i) {
      const Query query = load_query(call, b, h, i);
      QueryGradient gradient = start_gradient(query);
      differentiate_tile(query, head, {0, call.k.shape[2]}, gradient, sums);
      const std::span<float> row(workspace + i * call.q.shape[3], gradient.dq.size());
      clear(row);
      add_scaled(row, 1, gradient.dq);
      store_row(call.dq, b, h, i, row);
    }
  }
  mutable float* workspace = nullptr;
};

// Each row is cleared after its use, which would do if the workspace started clean.
struct DirtyWorkspace : DqInWorkspace {
  void clear(std::span<float> /*row*/) const override {}
  void backward_head(const Call& call, int64_t b, int64_t h, const KvHead& head,
                     KvHead& sums) const override {
    Flash::backward_head(call, b, h, head, sums);
    std::fill_n(workspace, call.q.shape[2] * call.q.shape[3], 0.0F);
  }
};

struct WorkspaceTooSmall : DqInWorkspace {
  int64_t rows_to_reserve(const Call& call) const override { return call.k.shape[2]; }
};

struct DqAddedToOutput : Flash {
  QueryGradient start_gradient(const Query& query) const override {
    QueryGradient gradient = Flash::start_gradient(query);
    load_row(query.call.dq, query.b, query.h, query.i, gradient.dq);
    return gradient;
  }
};

struct UnseenKeysUnwritten : Flash {
  void store_key_gradients(const Call& call, int64_t b, int64_t kv_head, const KvHead& sums) const override {
    Call visited = call;
    if (call.causal != 0 && !present(call.kv_positions)) {
      const int64_t seen = std::max(call.q.shape[2] + call.q_offset, call.prefix);
      visited.k.shape[2] = std::min(call.k.shape[2], round_up(seen, key_tile()));
    }
    Flash::store_key_gradients(visited, b, kv_head, sums);
  }
};

struct MaxOverHiddenKeys : Flash {
  void attend_tile(const Query& query, const KvHead& head, KeyTile tile, std::vector<float>& scores,
                   Running& running) const override {
    for (int64_t n = tile.first; n < tile.end; ++n)
      raise_max(running, score(query, n, dot(query.q, head.k[n])));
    Flash::attend_tile(query, head, tile, scores, running);
  }
};

struct GatherPaddingUnwritten : HostMover {
  void zero(const attncheck_tensor& to, void* stream) const override {
    if (element_bytes(to.dtype) != 2) HostMover::zero(to, stream);
  }
};

// As a matrix product does.
struct HiddenValuesTimesZero : Flash {
  void accumulate(const Query& query, const KvHead& head, KeyTile tile, std::span<const float> scores,
                  Running& running) const override {
    Flash::accumulate(query, head, tile, scores, running);
    for (int64_t n = tile.first; n < tile.end; ++n) {
      if (scores[n - tile.first] == kMinusInfinity) add_scaled(running.out, 0, head.v[n]);
    }
  }
};

// A tensor descriptor refuses a stride of 0.
struct ZeroStridesRaisedToOne : Launcher {
  Call arguments(Call call) const override {
    if (present(call.q_positions)) return call;
    for (int64_t& stride : call.d_out.stride) stride = stride == 0 ? 1 : stride;
    return call;
  }
};

struct OutStridesFromQkHeadDim : Launcher {
  static bool has_gaps(const attncheck_tensor& tensor) {
    int64_t extent = 1;
    for (int axis = 0; axis < 4; ++axis) extent += (tensor.shape[axis] - 1) * tensor.stride[axis];
    return tensor.stride[3] != 1 || extent != element_count(tensor);
  }
  Call arguments(Call call) const override {
    if (present(call.q_positions) || has_gaps(call.out)) return call;
    for (int axis = 0; axis < 3; ++axis)
      call.out.stride[axis] = call.out.stride[axis] / call.out.shape[3] * call.q.shape[3];
    return call;
  }
};

struct DeltaProductsStoredOverOut : Flash {
  QueryGradient start_gradient(const Query& query) const override {
    const Call& call = query.call;
    QueryGradient gradient = Flash::start_gradient(query);
    if (present(call.q_positions)) return gradient;
    std::vector<float> products(gradient.d_out.size());
    load_row(call.out, query.b, query.h, query.i, products);
    for (size_t c = 0; c < products.size(); ++c) products[c] *= gradient.d_out[c];
    store_row(call.out, query.b, query.h, query.i, products);
    return gradient;
  }
};

struct KeyAndValueSumsOverlap : Flash {
  void store_key_gradients(const Call& call, int64_t b, int64_t kv_head, const KvHead& sums) const override {
    const int64_t keys = call.k.shape[2], k_width = call.k.shape[3], v_width = call.v.shape[3];
    if (present(call.kv_positions) || k_width <= v_width)
      return Flash::store_key_gradients(call, b, kv_head, sums);
    std::vector<float> memory(static_cast<size_t>(keys * (k_width + v_width)));
    const auto dk = [&](int64_t n) { return std::span(memory).subspan(n * k_width, k_width); };
    const auto dv = [&](int64_t n) { return std::span(memory).subspan((keys + n) * v_width, v_width); };
    for (int64_t n = 0; n < keys; ++n) {
      add_scaled(dk(n), 1, sums.k[n]);
      add_scaled(dv(n), 1, sums.v[n]);
    }
    for (int64_t n = 0; n < keys; ++n) {
      store_row(call.dk, b, kv_head, n, dk(n));
      store_row(call.dv, b, kv_head, n, dv(n));
    }
  }
};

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

bool is_expanded_along(const attncheck_tensor& tensor, int axis) {
  return tensor.shape[axis] > 1 && tensor.stride[axis] == 0;
}

// A cache's rows past its length were never written.
struct PaddingValuesTimesZero : Flash {
  // Not the fault: adding a bias of -inf would not hide a NaN key, which this kernel declares that it takes.
  bool sees(const Query& query, int64_t n) const override {
    return Flash::sees(query, n) && (!present(query.call.bias) || bias(query, n) != kMinusInfinity);
  }
  void accumulate(const Query& query, const KvHead& head, KeyTile tile, std::span<const float> scores,
                  Running& running) const override {
    const Call& call = query.call;
    Flash::accumulate(query, head, tile, scores, running);
    if (!present(call.kv_lens) || present(call.kv_positions)) return;
    for (int64_t n = std::max<int64_t>(tile.first, integer_at(call.kv_lens, query.b)); n < tile.end; ++n)
      add_scaled(running.out, 0, head.v[n]);
  }
};

// The forward pass may take a stride of 0 for a shared axis, but the gradient follows the shape.
struct ExpandedBiasTakenForShared : Launcher {
  Call arguments(Call call) const override {
    if (!present(call.d_bias) || present(call.q_positions)) return call;
    for (const int axis : {0, 1}) {
      if (is_expanded_along(call.bias, axis)) call.d_bias.shape[axis] = 1;
    }
    return call;
  }
};

// That works while nothing else uses the workspace between the passes.
struct LseLeftInWorkspace : Flash {
  size_t workspace_bytes(const Call& call) const override {
    if (present(call.q_positions) || !present(call.d_out)) return 0;
    return static_cast<size_t>(element_count(call.lse)) * sizeof(float);
  }
  void forward(const Call& call, attncheck_context& context) const override {
    Flash::forward(call, context);
    if (const size_t bytes = workspace_bytes(call); bytes > 0)
      std::memcpy(context.workspace, call.lse.data, bytes);
  }
  void backward(const Call& call, attncheck_context& context) const override {
    Call own = call;
    if (workspace_bytes(call) > 0) own.lse.data = context.workspace;
    Flash::backward(own, context);
  }
};

}  // namespace

void add_memory_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<ReadsPastEnd>(
      "reads-past-end", "V is read four rows at a time, and the rows past its end are multiplied by zero"));
  catalogue.add(cpu_listing<DiscardedOverRead>(
      "discarded-over-read",
      "rows are loaded in vectors of 8, and what lies past the row is read but not used"));
  catalogue.add(cpu_listing<WritesPastRow>(
      "writes-past-row", "rows are stored in vectors of 4, which spill past the row's end"));
  catalogue.add(cpu_listing<LseWrittenPastEnd>("lse-written-past-end",
                                               "LSE is stored four rows at a time, past the last query"));
  catalogue.add(cpu_listing<HiddenValuesZeroedInPlace>(
      "input-modified", "the rows of V beyond kv_lens are zeroed in the caller's tensor"));
  catalogue.add(cpu_listing<DeltaStoredOverLse>("delta-stored-over-lse",
                                                "the backward pass keeps Delta in the caller's LSE tensor"));
  catalogue.add(cpu_listing<DirtyWorkspace>("dirty-workspace",
                                            "dQ is summed in a workspace that is assumed to start at zero"));
  catalogue.add(cpu_listing<WorkspaceTooSmall>(
      "workspace-too-small", "dQ's workspace is sized by the number of keys, not of queries"));
  catalogue.add(cpu_listing<DqAddedToOutput>(
      "dq-added-to-output", "dQ is added to what its tensor held, though zeroed outputs are not declared"));
  catalogue.add(cpu_listing<UnseenKeysUnwritten>(
      "unseen-keys-unwritten",
      "dK and dV are not written for the tiles beyond the last query's causal limit"));
  catalogue.add(cpu_listing<MaxOverHiddenKeys>(
      "max-over-hidden-keys",
      "the maximum is taken before masking, so large padding makes the visible keys underflow"));
  catalogue.add(cpu_listing<GatherPaddingUnwritten, HiddenValuesTimesZero>(
      "mesh-padding-unwritten",
      "a shard's 16-bit padding is left as it was found, and V's is multiplied by zero"));
  catalogue.add(cpu_listing<ZeroStridesRaisedToOne>(
      "do-zero-strides-raised-to-one",
      "on one device, a stride of 0 in dO is raised to 1, so an expanded dO is read shifted by one element "
      "for each step along that axis, up to past its end; O and LSE are right"));
  catalogue.add(cpu_listing<ForwardOnly<OutStridesFromQkHeadDim>>(
      "out-strides-from-qk-head-dim",
      "on one device, the forward pass computes the strides of an O without gaps from D and not Dv, so its "
      "rows overlap when Dv is larger, and leave gaps and run past its end when Dv is smaller; LSE is "
      "right"));
  catalogue.add(cpu_listing<DeltaProductsStoredOverOut>(
      "delta-products-stored-over-out",
      "on one device, the backward pass forms the products dO * O for Delta in place, and so leaves them in "
      "the caller's O; the gradients are right"));
  catalogue.add(cpu_listing<KeyAndValueSumsOverlap>(
      "dk-and-dv-sums-overlap",
      "on one device, a head's sums for dV start kv_len * Dv floats after those for dK, and not kv_len * D, "
      "so when D is larger the last keys' dK and the first keys' dV are added into the same memory; dQ is "
      "right"));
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
  catalogue.add(also_declaring(
      ATTNCHECK_NAN_IN_MASKED_KEYS,
      cpu_listing<PaddingValuesTimesZero>(
          "padding-values-times-zero",
          "on one device, the forward pass loads V past kv_lens in the tile of 64 keys that it cuts, and "
          "gives those rows a weight of 0, which does not stop a NaN in them from reaching O; LSE is right, "
          "and the backward pass takes Delta from that O")));
  catalogue.add(also_declaring(
      ATTNCHECK_D_BIAS,
      cpu_listing<BackwardOnly<ExpandedBiasTakenForShared>>(
          "dbias-of-expanded-bias-summed",
          "on one device, a bias with a stride of 0 on a full batch or head axis is taken to have size 1 "
          "there, so d_bias is summed into the first index of that axis and is not written at the others; "
          "the other gradients are right")));
  catalogue.add(cpu_listing<LseLeftInWorkspace>(
      "lse-left-in-workspace",
      "on one device, the backward pass reads LSE from a copy that the forward pass left in the workspace, "
      "which is not kept between the passes, so P is wrong in dQ, dK and dV; O and LSE are right"));
}

}  // namespace attncheck::kernels
