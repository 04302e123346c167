// Held-out faults in strides and memory.
#include <vector>

#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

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

void add_held_out_memory_faults(Catalogue& catalogue) {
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
