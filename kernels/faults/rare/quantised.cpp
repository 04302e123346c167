// Held-out faults in quantised inputs.
#include "kernels/faults/rare/rare.hpp"

namespace attncheck::kernels {
namespace {

// The hardware converts codes to FP16, and the product is left in that type.
struct DequantisedInFp16 : Serving {
  using Serving::Serving;
  void load_cached(const Call& call, Place place, int64_t h, std::span<float> k,
                   std::span<float> v) const override {
    Serving::load_cached(call, place, h, k, v);
    if (!is_quantised(call.k)) return;
    for (const std::span<float> row : {k, v}) {
      for (float& value : row) value = rounded(ATTNCHECK_FP16, value);
    }
  }
};

// Both scales belong to a column of P, but only V's can wait until after the softmax.
struct KeyTokenScalesFoldedIntoWeights : Serving {
  using Serving::Serving;
  void load_cached(const Call& call, Place place, int64_t h, std::span<float> k,
                   std::span<float> v) const override {
    if (call.scales != ATTNCHECK_SCALES_TOKEN || !present(call.k_scale))
      return Serving::load_cached(call, place, h, k, v);
    load_token(call.k, {}, place, h, k);
    load_token(call.v, call.v_scale, place, h, v);
    const float key_scale = scale_at(call.k_scale, place, h);
    for (float& value : v) value *= key_scale;
  }
};

// The append gets the cache as bytes, and views them as the platform's default FP8 type.
struct AppendAlwaysE4m3 : Serving {
  using Serving::Serving;
  void store_cached(const attncheck_tensor& cache, const attncheck_tensor& scales, Place place, int64_t h,
                    std::span<float> row) const override {
    attncheck_tensor view = cache;
    if (view.dtype == ATTNCHECK_E5M2) view.dtype = ATTNCHECK_E4M3;
    Serving::store_cached(view, scales, place, h, row);
  }
};

}  // namespace

void add_rare_quantised_faults(Catalogue& catalogue) {
  catalogue.add(with_quantised_inputs(cache_listing<DequantisedInFp16>(
      "dequantised-in-fp16",
      "the products of a quantised cache's codes and scales are rounded to FP16 whatever Q's type, so "
      "cached keys and values overflow or underflow outside its range, and are too coarse for a float32 "
      "Q")));
  catalogue.add(with_quantised_inputs(cache_listing<KeyTokenScalesFoldedIntoWeights>(
      "k-token-scales-folded-into-weights",
      "K's per-token scales are folded into P with V's, after the row sum, and not into the scores, so "
      "the cached keys are their bare codes, in O and LSE, and each cached value gets its key's scale "
      "too")));
  catalogue.add(with_quantised_inputs(cache_listing<AppendAlwaysE4m3>(
      "append-always-e4m3",
      "new keys and values are encoded as E4M3 for an E5M2 cache too, so the appended codes stand for "
      "other values; O is right",
      ATTNCHECK_APPENDS)));
}

}  // namespace attncheck::kernels
