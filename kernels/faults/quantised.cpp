// FP8 and INT8 codes, and their scales.
#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "kernels/cpu/quantised.hpp"

#include "kernels/faults/faults.hpp"

namespace attncheck::kernels {
namespace {

struct ScalesOnlyForPages : ServingLauncher {
  using ServingLauncher::ServingLauncher;
  Call arguments(Call call) const override {
    if (!is_paged(call)) call.k_scale = call.v_scale = {};
    return call;
  }
};

template <attncheck_tensor Call::*kScale>
struct ScaleIgnored : ServingLauncher {
  using ServingLauncher::ServingLauncher;
  Call arguments(Call call) const override {
    call.*kScale = {};
    return call;
  }
};

struct ScalesSwapped : ServingLauncher {
  using ServingLauncher::ServingLauncher;
  Call arguments(Call call) const override {
    std::swap(call.k_scale, call.v_scale);
    return call;
  }
};

struct ScaleOfFirstHead : Serving {
  using Serving::Serving;
  float scale_at(const attncheck_tensor& scales, Place place, int64_t /*h*/) const override {
    return Serving::scale_at(scales, place, 0);
  }
};

struct ScaleOfFirstSlot : Serving {
  using Serving::Serving;
  float scale_at(const attncheck_tensor& scales, Place place, int64_t h) const override {
    return Serving::scale_at(scales, {place.page, place.slot / 16 * 16}, h);
  }
};

struct QScaleByKvHead : Serving {
  using Serving::Serving;
  void load_query(const Call& call, Place place, int64_t h, std::span<float> q) const override {
    load_token(call.q, {}, place, h, q);
    if (!present(call.q_scale)) return;
    const float scale = scale_at(call.q_scale, place, h / (call.q.shape[1] / call.k.shape[1]));
    for (float& value : q) value *= scale;
  }
};

// The cache's scales are folded into the softmax scale and the epilogue, where the new keys get them too.
struct NewKeysScaled : Serving {
  using Serving::Serving;
  void load_new(const Call& call, Place place, int64_t h, std::span<float> k,
                std::span<float> v) const override {
    if (call.scales == ATTNCHECK_SCALES_TOKEN) return Serving::load_new(call, place, h, k, v);
    load_token(call.k_new, call.k_scale, place, h, k);
    load_token(call.v_new, call.v_scale, place, h, v);
  }
};

// K's scale multiplies the capped score: k_scale * cap * tanh(s / cap) has k_scale in the cap as well.
struct KScaleAfterSoftcap : ServingLauncher {
  using ServingLauncher::ServingLauncher;
  Call arguments(Call call) const override {
    if (present(call.k_scale) && call.scales == ATTNCHECK_SCALES_TENSOR)
      call.softcap *= load_element(call.k_scale, 0);
    return call;
  }
};

struct AppendsUnscaled : Serving {
  using Serving::Serving;
  void store_cached(const attncheck_tensor& cache, const attncheck_tensor& /*scales*/, Place place, int64_t h,
                    std::span<float> row) const override {
    store_token(cache, place, h, row);
  }
};

struct E5m2ReadAsE4m3 : Serving {
  using Serving::Serving;
  float decode(uint32_t dtype, uint8_t code) const override {
    return dtype == ATTNCHECK_E5M2 ? from_e4m3(code) : Serving::decode(dtype, code);
  }
};

// The FNUZ format's exponent has a bias of 8 and not 7, and its NaN is where -0 was.
struct E4m3ReadAsFnuz : Serving {
  using Serving::Serving;
  float decode(uint32_t dtype, uint8_t code) const override {
    if (dtype != ATTNCHECK_E4M3) return Serving::decode(dtype, code);
    return code == 0x80 ? std::numeric_limits<float>::quiet_NaN() : from_e4m3(code) / 2;
  }
};

// The fields are shifted into a float32 and the exponent is rebased, with no case for an exponent of 0.
struct E4m3SubnormalsAsNormal : Serving {
  using Serving::Serving;
  float decode(uint32_t dtype, uint8_t code) const override {
    if (dtype != ATTNCHECK_E4M3 || (code & 0x7f) == 0) return Serving::decode(dtype, code);
    return std::bit_cast<float>((code & 0x80U) << 24 | (((code & 0x7fU) << 20) + ((127U - 7U) << 23)));
  }
};

struct Int8ReadAsUnsigned : Serving {
  using Serving::Serving;
  float decode(uint32_t dtype, uint8_t code) const override {
    return dtype == ATTNCHECK_INT8 ? code : Serving::decode(dtype, code);
  }
};

// The dense kernel gets real values, so it learns of an E4M3 cache from a field that it does not use.
struct MarksE4m3Cache : Serving {
  using Serving::Serving;
  Call gather(const Call& call, std::span<const Sequence> sequences, Buffers& buffers) const override {
    Call dense = Serving::gather(call, sequences, buffers);
    if (call.v.dtype == ATTNCHECK_E4M3) dense.scales = ATTNCHECK_SCALES_TENSOR;
    return dense;
  }
};

struct PInE4m3Unscaled : Flash {
  float as_operand(const Call& call, float value) const override {
    const bool is_marked = call.scales != 0 && present(call.q_lens);
    return is_marked ? rounded_to_fp8(ATTNCHECK_E4M3, value) : Flash::as_operand(call, value);
  }
};

// The launcher folds it into the softmax scale, and the kernel still dequantises K.
struct KScaleTwice : ServingLauncher {
  using ServingLauncher::ServingLauncher;
  Call arguments(Call call) const override {
    if (present(call.k_scale) && call.scales == ATTNCHECK_SCALES_TENSOR)
      call.scale *= load_element(call.k_scale, 0);
    return call;
  }
};

struct TokenScalesWithoutPage : ServingLauncher {
  using ServingLauncher::ServingLauncher;
  Call arguments(Call call) const override {
    if (is_paged(call)) call.k_scale.stride[0] = call.v_scale.stride[0] = 0;
    return call;
  }
};

struct AppendTruncatesInt8 : Serving {
  using Serving::Serving;
  void store_cached(const attncheck_tensor& cache, const attncheck_tensor& scales, Place place, int64_t h,
                    std::span<float> row) const override {
    if (cache.dtype != ATTNCHECK_INT8) return Serving::store_cached(cache, scales, place, h, row);
    const float scale = present(scales) ? scale_at(scales, place, h) : 1;
    for (float& value : row) value = std::trunc(value / scale);
    store_token(cache, place, h, row);
  }
};

// As in the IEEE formats, where the largest finite value would be 240.
struct E4m3TopExponentSpecial : Serving {
  using Serving::Serving;
  float decode(uint32_t dtype, uint8_t code) const override {
    if (dtype != ATTNCHECK_E4M3 || (code & 0x78) != 0x78) return Serving::decode(dtype, code);
    return from_fp16(static_cast<uint16_t>((code & 0x80) << 8 | 0x7c00 | (code & 0x07) << 7));
  }
};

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

struct Int8ScaleTakenForLargestValue : Serving {
  using Serving::Serving;
  void load_token(const attncheck_tensor& tensor, const attncheck_tensor& scales, Place place, int64_t h,
                  std::span<float> row) const override {
    Serving::load_token(tensor, scales, place, h, row);
    if (tensor.dtype != ATTNCHECK_INT8 || !present(scales)) return;
    for (float& value : row) value /= 127;
  }
};

struct AppendSaturatesAtFnuzLimit : Serving {
  using Serving::Serving;
  void store_cached(const attncheck_tensor& cache, const attncheck_tensor& scales, Place place, int64_t h,
                    std::span<float> row) const override {
    if (cache.dtype != ATTNCHECK_E4M3) return Serving::store_cached(cache, scales, place, h, row);
    const float scale = present(scales) ? scale_at(scales, place, h) : 1;
    for (float& value : row) value = std::clamp(value / scale, -240.0F, 240.0F);
    store_token(cache, place, h, row);
  }
};

// The line that scales O's sums belongs after the loop. Its effect on each value is the same for all queries,
// since this loop visits all of a sequence's tiles.
struct ValueScaleInEveryTile : Serving {
  using Serving::Serving;
  void load_keys(const Call& call, const Sequence& sequence, const Call& dense, int64_t b) const override {
    Serving::load_keys(call, sequence, dense, b);
    if (!present(call.v_scale) || call.scales == ATTNCHECK_SCALES_TOKEN || present(call.k_new)) return;
    const int64_t keys = std::ssize(sequence.cached);
    std::vector<float> row(static_cast<size_t>(call.v.shape[3]));
    for (int64_t n = 0; n < keys; ++n) {
      const int64_t tiles_after = (keys - 1) / 64 - n / 64;
      const auto later_tiles = static_cast<float>(tiles_after);
      for (int64_t h = 0; h < call.v.shape[1] && sequence.cached[n]; ++h) {
        const float factor = std::pow(scale_at(call.v_scale, *sequence.cached[n], h), later_tiles);
        load_token(dense.v, {}, {b, n}, h, row);
        for (float& value : row) value *= factor;
        store_token(dense.v, {b, n}, h, row);
      }
    }
  }
};

// The append is left from when K and V had one scale.
struct AppendValuesWithKeyScale : Serving {
  using Serving::Serving;
  void append(const Call& call, int64_t b) const override {
    Call own = call;
    own.v_scale = call.k_scale;
    Serving::append(own, b);
  }
};

bool is_fp8(const attncheck_tensor& tensor) {
  return tensor.dtype == ATTNCHECK_E4M3 || tensor.dtype == ATTNCHECK_E5M2;
}

// The kernel has one template argument for the FP8 type.
struct QueryDecodedAsCacheType : ServingLauncher {
  using ServingLauncher::ServingLauncher;
  Call arguments(Call call) const override {
    if (is_fp8(call.q) && is_fp8(call.k)) call.q.dtype = call.k.dtype;
    return call;
  }
};

}  // namespace

void add_quantised_faults(Catalogue& catalogue) {
  const auto add = [&](const Listing& fault) { catalogue.add(with_quantised_inputs(fault)); };
  add(cache_listing<ScalesOnlyForPages>("kv-scales-only-for-pages",
                                        "the scales of K and V are ignored unless the cache is paged"));
  add(cache_listing<ScaleIgnored<&Call::v_scale>>("v-scale-ignored", "V's scale is ignored"));
  add(cache_listing<ScaleIgnored<&Call::q_scale>>("q-scale-ignored", "Q's scale is ignored"));
  add(cache_listing<ScalesSwapped>("kv-scales-swapped", "K gets V's scale, and V gets K's"));
  add(cache_listing<ScaleOfFirstHead>("scale-of-first-head", "every head gets the first head's scale"));
  add(cache_listing<ScaleOfFirstSlot>("token-scale-by-tile",
                                      "16 tokens at a time get the first one's scale"));
  add(cache_listing<QScaleByKvHead>("q-scale-by-kv-head", "Q's scales are indexed by the KV head"));
  add(cache_listing<NewKeysScaled>("new-keys-get-cache-scales",
                                   "the new keys, which are not quantised, get the cache's scales"));
  add(cache_listing<KScaleAfterSoftcap>("k-scale-after-softcap", "K's scale is applied after the softcap"));
  add(cache_listing<AppendsUnscaled>(
      "append-without-scale", "new keys are quantised for the cache without its scales", ATTNCHECK_APPENDS));
  add(cache_listing<E5m2ReadAsE4m3>("e5m2-read-as-e4m3", "E5M2 codes are decoded as E4M3"));
  add(cache_listing<E4m3ReadAsFnuz>("e4m3-read-as-fnuz",
                                    "E4M3 codes are decoded as FNUZ, which halves them and makes -0 a NaN"));
  add(cache_listing<E4m3SubnormalsAsNormal>("e4m3-subnormals-as-normal",
                                            "E4M3's subnormal codes get a leading 1"));
  add(cache_listing<Int8ReadAsUnsigned>("int8-read-as-unsigned", "INT8 codes are read as unsigned"));
  add(cache_listing<MarksE4m3Cache, PInE4m3Unscaled>(
      "p-in-e4m3-unscaled",
      "with an E4M3 cache, P is rounded to E4M3, undeclared and unscaled, so small weights vanish from O but "
      "not from the row sum"));
  add(cache_listing<KScaleTwice>("k-scale-twice", "K's per-tensor scale is applied twice"));
  add(cache_listing<TokenScalesWithoutPage>(
      "token-scales-without-page",
      "the per-token scales of K and V are read at the key's slot in page 0, whatever its page"));
  add(cache_listing<AppendTruncatesInt8>(
      "append-truncates-int8",
      "new keys and values are truncated toward zero for an INT8 cache, and not rounded", ATTNCHECK_APPENDS));
  add(cache_listing<E4m3TopExponentSpecial>(
      "e4m3-top-exponent-special", "E4M3 codes of 256 and more in size are decoded as infinity or NaN"));
  add(cache_listing<CodesInWholeVectors>("codes-in-whole-vectors",
                                         "a quantised cache's rows are loaded in vectors of 16 codes, so the "
                                         "channels of K and V after the last whole 16 read as zero"));
  add(cache_listing<ValueScaleDivides>(
      "v-scale-divides", "V's codes are divided by their per-tensor or per-head scale, and not multiplied"));
  add(cache_listing<OutputStagedInFp8>(
      "output-staged-in-fp8", "with an FP8 Q, O is rounded to Q's type before it is stored in its own"));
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
  catalogue.add(with_quantised_inputs(cache_listing<Int8ScaleTakenForLargestValue>(
      "int8-scale-taken-for-largest-value",
      "an INT8 cache's scales are taken for the largest value and divided by 127, though they are already "
      "the step, so the cached keys and values are 127 times too small")));
  catalogue.add(with_quantised_inputs(cache_listing<AppendSaturatesAtFnuzLimit>(
      "append-saturates-at-240",
      "new keys and values are clamped to 240 for an E4M3 cache, the largest value of its FNUZ form, and not "
      "to 448, so larger ones are appended as 240; O is right",
      ATTNCHECK_APPENDS)));
  catalogue.add(with_quantised_inputs(cache_listing<ValueScaleInEveryTile>(
      "v-scale-in-every-tile",
      "without new keys, O's sums are multiplied by V's per-tensor or per-head scale after each of a "
      "sequence's tiles of 64 keys, and not once at the end, so a value gets the scale once more for "
      "each later tile; LSE is right")));
  catalogue.add(with_quantised_inputs(cache_listing<AppendValuesWithKeyScale>(
      "append-values-with-k-scale",
      "new values are quantised for the cache with K's scales and not V's; the appended keys and O are "
      "right",
      ATTNCHECK_APPENDS)));
  catalogue.add(with_quantised_inputs(cache_listing<QueryDecodedAsCacheType>(
      "q-decoded-as-cache-type",
      "beside an FP8 cache, an FP8 Q is decoded as the cache's type, so an E4M3 Q is read as E5M2, or "
      "the reverse, when the two differ; K and V are read rightly")));
}

}  // namespace attncheck::kernels
