// How shipped kernels compute on an FP8 cache.
#include <array>

#include "kernels/cpu/quantised.hpp"
#include "kernels/variants/narrowing.hpp"
#include "kernels/variants/variants.hpp"

namespace attncheck::kernels {
namespace {

// These kernels give up precision, not range: an overflow would be a real fault.
float rounded_to_e4m3(float value) { return rounded_to_fp8(ATTNCHECK_E4M3, value); }

struct DequantisesToResultType : Serving {
  using Serving::Serving;
  void load_cached(const Call& call, Place place, int64_t h, std::span<float> k,
                   std::span<float> v) const override {
    Serving::load_cached(call, place, h, k, v);
    round_each(call.out.dtype, k);
    round_each(call.out.dtype, v);
  }
};

template <int kFactor>
struct Fp8Weights : Flash {
  float as_operand(const Call& /*call*/, float value) const override {
    return rounded_to_e4m3(kFactor * value) / kFactor;
  }
};

struct SumOfFp8Weights : Fp8Weights<256> {
  void accumulate(const Query& query, const KvHead& head, KeyTile tile, std::span<const float> scores,
                  Running& running) const override {
    float sum = running.sum;
    for (const float score : scores) {
      if (score != kMinusInfinity) sum += as_operand(query.call, exponential(score - running.max));
    }
    Flash::accumulate(query, head, tile, scores, running);
    running.sum = sum;
  }
};

constexpr size_t kFp8Step = 32;

// One step of Hopper's FP8 tensor cores: the accumulator and the products keep 13 bits below the leading bit
// of the largest.
float add_fp8_products(float accumulator, std::span<const float> products) {
  float largest = std::abs(accumulator);
  for (const float product : products) largest = std::max(largest, std::abs(product));
  if (!std::isnormal(largest)) return accumulator;
  const double unit = std::ldexp(1.0, std::ilogb(largest) - 13);
  double units = std::trunc(accumulator / unit);
  for (const float product : products) units += std::trunc(product / unit);
  return static_cast<float>(units * unit);
}

struct HopperFp8 : Fp8Weights<256> {
  int64_t key_tile() const override { return kFp8Step; }

  float dot(std::span<const float> a, std::span<const float> b) const override {
    std::array<float, kFp8Step> products{};
    float sum = 0;
    for (size_t first = 0; first < a.size(); first += kFp8Step) {
      const size_t count = std::min(kFp8Step, a.size() - first);
      for (size_t c = 0; c < count; ++c) products[c] = a[first + c] * b[first + c];
      sum = add_fp8_products(sum, {products.data(), count});
    }
    return sum;
  }

  void accumulate(const Query& query, const KvHead& head, KeyTile tile, std::span<const float> scores,
                  Running& running) const override {
    std::array<float, kFp8Step> weights{}, products{};
    for (size_t n = 0; n < scores.size(); ++n) {
      if (scores[n] == kMinusInfinity) continue;
      const float weight = exponential(scores[n] - running.max);
      running.sum += weight;
      weights[n] = as_operand(query.call, weight);
    }
    for (size_t c = 0; c < running.out.size(); ++c) {
      for (int64_t n = 0; n < std::ssize(scores); ++n)
        products[n] = weights[n] == 0 ? 0 : weights[n] * head.v[tile.first + n][c];
      running.out[c] = add_fp8_products(running.out[c], products);
    }
  }
};

// The kernel sees V's codes alone, and its wrapper scales the result.
struct ScalesRoundedOutput : Serving {
  using Serving::Serving;
  void forward(const Call& call, attncheck_context& context) const override {
    Call unscaled = call;
    unscaled.v_scale = {};
    Serving::forward(unscaled, context);
    if (!present(call.v_scale)) return;
    std::vector<float> row(static_cast<size_t>(call.out.shape[3]));
    for (int64_t b = 0; b < sequence_count(call); ++b) {
      for (int64_t h = 0; h < call.q.shape[1]; ++h) {
        const float scale = scale_at(call.v_scale, {0, 0}, h / (call.q.shape[1] / call.k.shape[1]));
        for (int64_t i = 0; i < q_len(call, b); ++i) {
          load_token(call.out, {}, first_query(call, b) + i, h, row);
          for (float& value : row) value *= scale;
          store_token(call.out, first_query(call, b) + i, h, row);
        }
      }
    }
  }
};

struct QueryInCacheType : Serving {
  using Serving::Serving;
  Call gather(const Call& call, std::span<const Sequence> sequences, Buffers& buffers) const override {
    Call dense = Serving::gather(call, sequences, buffers);
    if (is_quantised(call.q)) return dense;
    const attncheck_tensor given = dense.q;
    dense.q = buffers.take(ATTNCHECK_FP32, {given.shape[0], given.shape[1], given.shape[2], given.shape[3]});
    HostMover().copy(dense.q, given, nullptr);
    for (float& value :
         std::span(static_cast<float*>(dense.q.data), static_cast<size_t>(element_count(given))))
      value = rounded_to_e4m3(value);
    return dense;
  }
};

// Every key is in an E4M3 cache, with a scale for the tensor or for each head.
Listing on_e4m3_cache(uint32_t dtypes, uint32_t precision, Listing listing) {
  attncheck_attention_declaration& declared = listing.attention_declaration;
  declared.features &= ~uint64_t{ATTNCHECK_NEW_KEYS};
  declared.dtypes = dtypes;
  declared.kv_dtypes = ATTNCHECK_E4M3;
  declared.scales = ATTNCHECK_SCALES_TENSOR | ATTNCHECK_SCALES_HEAD;
  declared.precision = precision;
  return listing;
}

}  // namespace

void add_fp8_variants(Catalogue& catalogue) {
  constexpr uint32_t kHalves = ATTNCHECK_BF16 | ATTNCHECK_FP16;
  catalogue.add(with_quantised_inputs(cache_listing<DequantisesToResultType>(
      "fp8-dequantised", "K and V are scaled, then rounded to the results' type")));
  catalogue.add(on_e4m3_cache(
      ATTNCHECK_E4M3, ATTNCHECK_PRECISION_P_FP8 | ATTNCHECK_PRECISION_FP8_SUMS,
      cache_listing<HopperFp8>("fp8-hopper", "256 P goes to E4M3, and both products' sums keep 14 bits")));
  catalogue.add(
      on_e4m3_cache(ATTNCHECK_E4M3, ATTNCHECK_PRECISION_P_FP8 | ATTNCHECK_PRECISION_V_SCALED,
                    cache_listing<Fp8Weights<448>, ScalesRoundedOutput>(
                        "fp8-v-scale-last", "448 P goes to E4M3, and V's scale multiplies the rounded O")));
  catalogue.add(
      on_e4m3_cache(ATTNCHECK_E4M3, ATTNCHECK_PRECISION_P_FP8 | ATTNCHECK_PRECISION_FP8_ROW_SUM,
                    cache_listing<SumOfFp8Weights>("fp8-row-sum", "the row sum is of the weights in E4M3")));
  catalogue.add(on_e4m3_cache(kHalves, ATTNCHECK_PRECISION_Q_FP8 | ATTNCHECK_PRECISION_P_FP8_UNSCALED,
                              cache_listing<Fp8Weights<1>, QueryInCacheType>(
                                  "fp8-q-and-p", "a 16-bit Q goes to E4M3, and so does P, unscaled")));
}

}  // namespace attncheck::kernels
