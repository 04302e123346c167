// Held-out faults in FP8 and INT8 calls.
#include "kernels/cpu/quantised.hpp"
#include "kernels/faults/held_out.hpp"

namespace attncheck::kernels {
namespace {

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

}  // namespace

void add_held_out_quantised_faults(Catalogue& catalogue) {
  const auto add = [&](const Listing& fault) { catalogue.add(with_quantised_inputs(fault)); };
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
}

}  // namespace attncheck::kernels
