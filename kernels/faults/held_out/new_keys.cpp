// Held-out faults in new keys, and appending them.
#include <algorithm>

#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

struct AppendIncludesPaddingRows : Serving {
  using Serving::Serving;
  void append(const Call& call, int64_t b) const override {
    if (!present(call.q_lens)) return Serving::append(call, b);
    const int64_t room = is_paged(call) ? round_up(kv_len(call, b), call.k.shape[2]) : call.k.shape[2];
    const int64_t rows = std::min(call.k_new.shape[2], room - kv_len(call, b) + q_len(call, b));
    std::vector<float> k(static_cast<size_t>(call.k.shape[3])), v(static_cast<size_t>(call.v.shape[3]));
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t h = 0; h < call.k.shape[1]; ++h) {
        load_new(call, first_query(call, b) + i, h, k, v);
        store_cached(call.k, call.k_scale, append_place(call, b, i), h, k);
        store_cached(call.v, call.v_scale, append_place(call, b, i), h, v);
      }
    }
  }
};

// The early exit tests the cache's length, and not the sequence's.
struct EmptyCacheSkipsNewKeys : Serving {
  using Serving::Serving;
  Sequence sequence(const Call& call, int64_t b) const override {
    Sequence found = Serving::sequence(call, b);
    if (found.cached.empty()) found.kv_len = 0;
    return found;
  }
};

}  // namespace

void add_held_out_new_key_faults(Catalogue& catalogue) {
  catalogue.add(cache_listing<AppendIncludesPaddingRows>(
      "append-includes-padding-rows",
      "with q_lens, the padding rows of the new keys and values are appended too, after a sequence's last "
      "key, as far as its page or its batch row goes; O is right",
      ATTNCHECK_APPENDS));
  catalogue.add(cache_listing<EmptyCacheSkipsNewKeys>("empty-cache-skips-new-keys",
                                                      "a sequence with no cached key leaves before the pass "
                                                      "over its new keys, so its queries see no key at all"));
}

}  // namespace attncheck::kernels
