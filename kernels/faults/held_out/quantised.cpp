// Held-out faults in FP8 and INT8 calls.
#include <algorithm>

#include "kernels/cpu/quantised.hpp"
#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

// A vector of 16 bytes holds 16 codes, and the head dim is checked only for 16-bit types.
struct CodesInWholeVectors : Serving {
  using Serving::Serving;
  void load_cached(const Call& call, Place place, int64_t h, std::span<float> k,
                   std::span<float> v) const override {
    const auto whole = [&](std::span<float> row) {
      return is_quantised(call.k) && row.size() > 16 ? row.first(row.size() / 16 * 16) : row;
    };
    Serving::load_cached(call, place, h, whole(k), whole(v));
  }
};

// It is folded into the row sum, which O is divided by.
struct ValueScaleDivides : Serving {
  using Serving::Serving;
  void load_cached(const Call& call, Place place, int64_t h, std::span<float> k,
                   std::span<float> v) const override {
    if (!present(call.v_scale) || call.scales == ATTNCHECK_SCALES_TOKEN)
      return Serving::load_cached(call, place, h, k, v);
    load_token(call.k, call.k_scale, place, h, k);
    load_token(call.v, {}, place, h, v);
    for (float& value : v) value /= scale_at(call.v_scale, place, h);
  }
};

// The epilogue's staging buffer is declared with Q's type.
struct OutputStagedInFp8 : Serving {
  using Serving::Serving;
  void store_results(const Call& call, const Sequence& sequence, const Call& dense,
                     int64_t b) const override {
    if (is_quantised(call.q)) {
      for (float& value : std::span(static_cast<float*>(dense.out.data) + b * dense.out.stride[0],
                                    static_cast<size_t>(dense.out.stride[0])))
        value = from_code(call.q.dtype, to_code(call.q.dtype, value));
    }
    Serving::store_results(call, sequence, dense, b);
  }
};

}  // namespace

void add_held_out_quantised_faults(Catalogue& catalogue) {
  const auto add = [&](const Listing& fault) { catalogue.add(with_quantised_inputs(fault)); };
  add(cache_listing<CodesInWholeVectors>("codes-in-whole-vectors",
                                         "a quantised cache's rows are loaded in vectors of 16 codes, so the "
                                         "channels of K and V after the last whole 16 read as zero"));
  add(cache_listing<ValueScaleDivides>(
      "v-scale-divides", "V's codes are divided by their per-tensor or per-head scale, and not multiplied"));
  add(cache_listing<OutputStagedInFp8>(
      "output-staged-in-fp8", "with an FP8 Q, O is rounded to Q's type before it is stored in its own"));
}

}  // namespace attncheck::kernels
