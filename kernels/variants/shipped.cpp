// The roundings of kernels that others ship, in the forward pass. Each declares its own in `precision`.
#include <numbers>
#include <numeric>

#include "kernels/variants/narrowing.hpp"
#include "kernels/variants/row_by_row.hpp"
#include "kernels/variants/variants.hpp"

namespace attncheck::kernels {
namespace {

// As from `(q * k).to(float32).sum()`, in SGLang's decode.
struct RoundedProducts : Flash {
  void attend_tile(const Query& query, const KvHead& head, KeyTile tile, std::vector<float>& scores,
                   Running& running) const override {
    // A bias of -inf would not hide an infinite product.
    const auto product = [&](float q, float k) {
      const float narrow = as_operand(query.call, q * k);
      return std::isinf(narrow) ? q * k : narrow;
    };
    scores.assign(static_cast<size_t>(tile.end - tile.first), hidden_score());
    for (int64_t n = tile.first; n < tile.end; ++n) {
      if (!sees(query, n)) continue;
      const float sum =
          std::inner_product(query.q.begin(), query.q.end(), head.k[n].begin(), 0.0F, std::plus{}, product);
      scores[n - tile.first] = score(query, n, sum);
    }
    raise_max(running, std::ranges::max(scores));
    accumulate(query, head, tile, scores, running);
  }
};

struct RoundedSplitLse : SplitKv {
  Partial attend_split(const Query& query, const KvHead& head, KeyTile split) const override {
    Partial partial = SplitKv::attend_split(query, head, split);
    partial.lse = as_operand(query.call, partial.lse);
    return partial;
  }
};

struct RoundedRowSum : Flash {
  int64_t key_tile() const override { return 32; }

  void accumulate(const Query& query, const KvHead& head, KeyTile tile, std::span<const float> scores,
                  Running& running) const override {
    Flash::accumulate(query, head, tile, scores, running);
    const float narrow = as_operand(query.call, running.sum);
    if (std::isfinite(narrow)) running.sum = narrow;
  }
};

struct RoundedLse : Flash {
  void finish(const Query& query, Running& running) const override {
    Flash::finish(query, running);
    const attncheck_tensor& lse = query.call.lse;
    if (!present(lse)) return;
    const int64_t place = row_start(lse, query.b, query.h, query.i);
    store_element(lse, place, as_operand(query.call, load_element(lse, place)));
  }
};

// As in FlashAttention-4, whose rescales keep the hardware's exponential.
struct CubicExponential : Flash {
  // A power of two times the series of the rest, which is at most ln(2) / 2.
  static float cubic_exp(float x) {
    const float whole = std::round(std::max(x, -100.0F) * std::numbers::log2e_v<float>);
    const float rest = x - whole * std::numbers::ln2_v<float>;
    return x < -100 ? 0 : std::ldexp(1 + rest * (1 + rest * (0.5F + rest / 6)), static_cast<int>(whole));
  }

  void accumulate(const Query& query, const KvHead& head, KeyTile tile, std::span<const float> scores,
                  Running& running) const override {
    for (int64_t n = tile.first; n < tile.end; ++n) {
      if (scores[n - tile.first] == kMinusInfinity) continue;
      const float weight = cubic_exp(scores[n - tile.first] - running.max);
      running.sum += weight;
      add_scaled(running.out, as_operand(query.call, weight), head.v[n]);
    }
  }
};

void round_to_int8(std::span<float> values) {
  const float largest = std::abs(std::ranges::max(values, {}, [](float value) { return std::abs(value); }));
  for (float& value : values) value = largest == 0 ? 0 : std::round(value / largest * 127) / 127 * largest;
}

// As in SageAttention. K gets its mean back afterwards, which a softcap, a sink and LSE need.
template <bool kCentred>
struct Int8Scores : Flash {
  Query load_query(const Call& call, int64_t b, int64_t h, int64_t i) const override {
    Query query = Flash::load_query(call, b, h, i);
    round_to_int8(query.q);
    return query;
  }

  KvHead load_kv_head(const Call& call, int64_t b, int64_t kv_head) const override {
    KvHead head = Flash::load_kv_head(call, b, kv_head);
    const int64_t keys = call.k.shape[2];
    std::vector<float> mean(head.k[0].size());
    for (int64_t n = 0; n < keys && kCentred; ++n) add_scaled(mean, 1, head.k[n]);
    for (float& value : mean) value = as_operand(call, value / static_cast<float>(keys));
    for (int64_t first = 0; first < keys; first += key_tile()) {
      const int64_t end = std::min(keys, first + key_tile());
      const std::span tile(head.k[first].data(), static_cast<size_t>(end - first) * mean.size());
      for (int64_t n = first; n < end; ++n) add_scaled(head.k[n], -1, mean);
      round_each(call.q.dtype, tile);
      round_to_int8(tile);
      for (int64_t n = first; n < end; ++n) add_scaled(head.k[n], 1, mean);
    }
    return head;
  }

  void backward(const Call& call, attncheck_context& context) const override {
    Flash().backward(call, context);
  }
};

// Each instruction adds 16 products to a tile's sum, which is in FP16.
struct HalfTiles : Flash {
  void accumulate(const Query& /*query*/, const KvHead& head, KeyTile tile, std::span<const float> scores,
                  Running& running) const override {
    std::vector<float> sums(running.out.size());
    for (int64_t n = tile.first; n < tile.end; ++n) {
      if (const float score = scores[n - tile.first]; score != kMinusInfinity) {
        const float weight = exponential(score - running.max), narrow = rounded(ATTNCHECK_FP16, weight);
        running.sum += weight;
        for (size_t c = 0; c < sums.size(); ++c) sums[c] += narrow * rounded(ATTNCHECK_FP16, head.v[n][c]);
      }
      if (n % 16 == 15 || n + 1 == tile.end) round_each(ATTNCHECK_FP16, sums);
    }
    add_scaled(running.out, 1, sums);
  }
};

// A scale for a whole block would take in a rank's padding, and NaN.
Listing with_scales_by_block(Listing listing) {
  listing.attention_declaration.meshes = {};
  listing.attention_declaration.features &= ~uint64_t{ATTNCHECK_NAN_IN_MASKED_KEYS};
  return listing;
}

}  // namespace

void add_shipped_variants(Catalogue& catalogue) {
  catalogue.add(attention_variant<RoundedProducts>(
      "rounded-products", "each product of q.k is rounded to the input type", ATTNCHECK_PRECISION_PRODUCTS));
  catalogue.add(attention_variant<RoundedSplitLse>(
      "rounded-split-lse", "split-KV with each split's LSE in the input type", ATTNCHECK_PRECISION_MAX));
  catalogue.add(attention_variant<RoundedRowSum>(
      "rounded-row-sum", "the row sum is kept in the input type between blocks of 32 keys",
      ATTNCHECK_PRECISION_ROW_SUM));
  catalogue.add(without_ring(attention_variant<RoundedLse>("rounded-lse", "LSE is kept in the input type",
                                                           ATTNCHECK_PRECISION_LSE)));
  catalogue.add(attention_variant<CubicExponential>(
      "cubic-exponential", "the weights come from a cubic polynomial", ATTNCHECK_PRECISION_EXP));
  catalogue.add(with_scales_by_block(attention_variant<Int8Scores<false>>(
      "int8-scores", "Q and K are quantised to INT8, by query and by tile", ATTNCHECK_PRECISION_INT8_QK)));
  catalogue.add(with_scales_by_block(
      attention_variant<Int8Scores<true>>("int8-centred-scores", "the same, after K's mean is subtracted",
                                          ATTNCHECK_PRECISION_INT8_QK | ATTNCHECK_PRECISION_K_CENTRED)));
  catalogue.add(attention_variant<HalfTiles>(
      "fp16-tiles", "P and V are multiplied and summed in FP16, by tile", ATTNCHECK_PRECISION_FP16_PV));
}

}  // namespace attncheck::kernels
