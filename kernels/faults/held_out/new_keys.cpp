// Held-out faults in new keys, and appending them.
#include <algorithm>

#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

// RoPE leaves K contiguous, while V is still a slice of the projection.
struct NewValuesWithNewKeyStrides : ServingLauncher {
  using ServingLauncher::ServingLauncher;
  Call arguments(Call call) const override {
    if (present(call.k_new)) std::ranges::copy(call.k_new.stride, call.v_new.stride);
    return call;
  }
};

// Only the attention kernel was taught the second layout.
struct AppendAlwaysSlotMajor : Serving {
  using Serving::Serving;
  void append(const Call& call, int64_t b) const override {
    Call own = call;
    for (attncheck_tensor* pool : {&own.k, &own.v}) {
      const int64_t width = pool->shape[3];
      if (!is_paged(call) || pool->stride[3] != 1 || pool->stride[2] != width ||
          pool->stride[1] != pool->shape[2] * width)
        continue;
      pool->stride[1] = width;
      pool->stride[2] = pool->shape[1] * width;
    }
    Serving::append(own, b);
  }
};

}  // namespace

void add_held_out_new_key_faults(Catalogue& catalogue) {
  catalogue.add(cache_listing<NewValuesWithNewKeyStrides>(
      "new-values-with-new-key-strides",
      "the new values are read with the new keys' strides, which is wrong when their own differ, as with "
      "another head dim; the cached values and LSE are right"));
  catalogue.add(cache_listing<AppendAlwaysSlotMajor>(
      "append-always-slot-major",
      "an append writes dense pages of [Hkv, S, D] as [S, Hkv, D], so with several KV heads and slots "
      "the new keys and values land on other heads and slots of their page; O is right",
      ATTNCHECK_APPENDS));
}

}  // namespace attncheck::kernels
