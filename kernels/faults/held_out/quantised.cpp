// Held-out faults in FP8 and INT8 calls.
#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

struct E4m3SignInExponent : Serving {
  using Serving::Serving;
  float decode(uint32_t dtype, uint8_t code) const override {
    return dtype == ATTNCHECK_E4M3 ? 256 * from_fp16(static_cast<uint16_t>(code << 7))
                                   : Serving::decode(dtype, code);
  }
};

// The cache is allocated as bytes, and the store converts to its pointer's type.
struct AppendFp8AsIntegers : Serving {
  using Serving::Serving;
  void store_cached(const attncheck_tensor& cache, const attncheck_tensor& scales, Place place, int64_t h,
                    std::span<float> row) const override {
    attncheck_tensor bytes = cache;
    if (is_quantised(cache)) bytes.dtype = ATTNCHECK_INT8;
    Serving::store_cached(bytes, scales, place, h, row);
  }
};

// The dense kernel gets real keys, and here also the scale that is in them.
struct KeepsKeyScale : Serving {
  using Serving::Serving;
  Call gather(const Call& call, std::span<const Sequence> sequences, Buffers& buffers) const override {
    Call dense = Serving::gather(call, sequences, buffers);
    if (call.scales != ATTNCHECK_SCALES_TOKEN) dense.k_scale = call.k_scale;
    return dense;
  }
};

struct KeyScaleMultipliesBias : Flash {
  float bias(const Query& query, int64_t n) const override {
    const Call& call = query.call;
    if (!present(call.k_scale) || call.softcap > 0) return Flash::bias(query, n);
    return Flash::bias(query, n) *
           load_element(call.k_scale, row_start(call.k_scale, 0, kv_head_of(call, query.h), 0));
  }
};

// That is right for a scale that the keys share.
struct ValueScaleInEpilogue : Serving {
  using Serving::Serving;
  void load_keys(const Call& call, const Sequence& sequence, const Call& dense, int64_t b) const override {
    last = sequence.cached.empty() ? std::nullopt : sequence.cached.back();
    Serving::load_keys(call, sequence, dense, b);
  }
  void load_cached(const Call& call, Place place, int64_t h, std::span<float> k,
                   std::span<float> v) const override {
    load_token(call.k, call.k_scale, place, h, k);
    load_token(call.v, {}, place, h, v);
    const float scale = present(call.v_scale) ? scale_at(call.v_scale, last.value_or(place), h) : 1;
    for (float& value : v) value *= scale;
  }
  mutable std::optional<Place> last;
};

}  // namespace

void add_held_out_quantised_faults(Catalogue& catalogue) {
  const auto add = [&](const Listing& fault) { catalogue.add(with_quantised_inputs(fault)); };
  add(cache_listing<E4m3SignInExponent>(
      "e4m3-sign-shifted-into-exponent",
      "E4M3 codes are widened to FP16 by one shift, which leaves the sign in the exponent's top bit, so "
      "negative codes become large positive values or NaN"));
  add(cache_listing<AppendFp8AsIntegers>("append-fp8-as-integers",
                                         "new keys and values are converted to 8-bit integers for an FP8 "
                                         "cache, and not encoded as FP8; O is right",
                                         ATTNCHECK_APPENDS));
  add(cache_listing<KeepsKeyScale, KeyScaleMultipliesBias>(
      "k-scale-multiplies-bias",
      "without a softcap, K's per-tensor or per-head scale is applied after the bias is added, and so "
      "multiplies the bias too"));
  add(cache_listing<ValueScaleInEpilogue>(
      "v-token-scale-in-epilogue",
      "V's per-token scale is applied once, after the loop, so all of a sequence's cached values get the "
      "scale of its last; LSE is right"));
}

}  // namespace attncheck::kernels
