// Mistakes in the bias's gradient.
#include <algorithm>

#include "kernels/faults/faults.hpp"

namespace attncheck::kernels {
namespace {

struct BiasGradientScaled : Flash {
  float bias_gradient(const Query& query, const QueryGradient& gradient, const Pair& pair) const override {
    return Flash::bias_gradient(query, gradient, pair) * score_slope(query, pair.dot);
  }
};

struct BiasGradientOverwritten : Flash {
  void add_bias_row(const Query& query, const KvHead& head, std::span<float> sums) const override {
    std::ranges::fill(sums, 0.0F);
    Flash::add_bias_row(query, head, sums);
  }
};

struct BiasGradientOfSkippedTiles : Flash {
  void store_bias_row(const Query& query, std::span<const float> sums) const override {
    for (const KeyTile& tile : key_tiles(query.call)) {
      if (skips(query, tile)) continue;
      const int64_t keys = tile.end - tile.first;
      store_row(slice(query.call.d_bias, 3, tile.first, keys), query.b, query.h, query.i,
                sums.subspan(tile.first, keys));
    }
  }
};

// The kernel expects the padded rows that its vector stores need. Stores past a head's end are dropped.
struct BiasGradientRowsAligned : Flash {
  void store_bias_row(const Query& query, std::span<const float> sums) const override {
    const attncheck_tensor& to = query.call.d_bias;
    const int64_t head = row_start(to, query.b, query.h, 0), first = query.i * round_up(to.shape[3], 8);
    const int64_t count = std::min(to.shape[3], to.shape[2] * to.shape[3] - first);
    for (int64_t n = 0; n < count; ++n) store_element(to, head + first + n, sums[n]);
  }
};

// Atomic adds go straight to the result. A mesh gives its ranks a float32 one.
struct BiasGradientSummedInOwnType : Flash {
  void add_bias_row(const Query& query, const KvHead& head, std::span<float> sums) const override {
    const uint32_t dtype = query.call.d_bias.dtype;
    std::vector<float> terms(sums.size());
    Flash::add_bias_row(query, head, terms);
    for (size_t n = 0; n < sums.size(); ++n) sums[n] = rounded(dtype, sums[n] + rounded(dtype, terms[n]));
  }
};

}  // namespace

void add_bias_gradient_faults(Catalogue& catalogue) {
  const auto add = [&](const Listing& fault) { catalogue.add(also_declaring(ATTNCHECK_D_BIAS, fault)); };
  add(cpu_listing<BiasGradientScaled>(
      "dbias-scaled", "d_bias is the dS of dQ and dK, with the scale and the softcap's slope in it"));
  add(cpu_listing<BiasGradientOverwritten>(
      "dbias-not-summed", "the batch rows and heads that share a bias store over each other's d_bias"));
  add(cpu_listing<BiasGradientOfSkippedTiles>(
      "dbias-skipped-tiles-unwritten", "d_bias is left unwritten in the tiles of keys that a query skips"));
  add(cpu_listing<BiasGradientRowsAligned>(
      "dbias-rows-aligned-to-8",
      "d_bias's rows are stored kv_len rounded up to 8 apart within a head, so unless kv_len is a "
      "multiple of 8 all but the first are misplaced; the other gradients are right"));
  add(cpu_listing<BiasGradientSummedInOwnType>(
      "dbias-summed-in-own-type",
      "on one device, the terms of the batch rows and heads that share a 16-bit bias are added to d_bias in "
      "its own type, and not in float32"));
}

}  // namespace attncheck::kernels
