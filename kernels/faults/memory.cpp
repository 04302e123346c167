// Memory that is read or written though it should not be, and memory that should be written and is not.
#include <algorithm>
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
}

}  // namespace attncheck::kernels
