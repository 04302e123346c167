// Kernels that follow, and declare, another convention.
#include <numbers>

#include "kernels/variants/row_by_row.hpp"
#include "kernels/variants/variants.hpp"

namespace attncheck::kernels {
namespace {

struct LseBase2 : Flash {
  float log_sum_exp(const Running& running) const override {
    return running.max * std::numbers::log2e_v<float> + std::log2(running.sum);
  }
  QueryGradient start_gradient(const Query& query) const override {
    QueryGradient gradient = Flash::start_gradient(query);
    gradient.lse *= std::numbers::ln2_v<float>;
    return gradient;
  }
};

// The backward pass needs no change: exp(score - inf) is 0.
struct EmptyLsePlusInfinity : Flash {
  float log_sum_exp(const Running& running) const override {
    return running.sum == 0 ? -kMinusInfinity : Flash::log_sum_exp(running);
  }
};

// An empty row weighs all keys alike, whatever Q and K are, so it adds to dV alone.
struct EmptyRowsMean : RowByRow {
  Running attend_row(const Query& query, const KvHead& head) const override {
    const int64_t keys = query.call.k.shape[2];
    Running running = attend_keys(query, head, {0, keys});
    if (running.sum != 0 || present(query.call.sinks)) return running;
    for (int64_t n = 0; n < keys; ++n) add_scaled(running.out, 1, head.v[n]);
    running.sum = static_cast<float>(keys);
    return running;
  }
  void differentiate_tile(const Query& query, const KvHead& head, KeyTile tile, QueryGradient& gradient,
                          KvHead& sums) const override {
    if (gradient.lse != kMinusInfinity) return Flash::differentiate_tile(query, head, tile, gradient, sums);
    const float p = as_operand(query.call, 1 / static_cast<float>(query.call.k.shape[2]));
    for (int64_t n = tile.first; n < tile.end; ++n) add_scaled(sums.v[n], p, gradient.d_out);
  }
  bool skips(const Query& /*query*/, KeyTile /*tile*/) const override { return false; }
};

Listing one_rank(const char* name, const char* description, uint32_t sharding) {
  Listing listing{.name = name, .description = description, .attention = std::make_shared<Flash>()};
  listing.attention_declaration.sharding = sharding;
  listing.attention_declaration.exchanges = listing.attention_declaration.shard_orders = 0;
  return also_declaring(ATTNCHECK_SINKS, listing);
}

}  // namespace

void add_convention_variants(Catalogue& catalogue) {
  Listing base2 = attention_variant<LseBase2>("lse-base-2", "LSE is in base 2");
  base2.attention_declaration.lse_base = ATTNCHECK_LSE_BASE_2;
  catalogue.add(without_ring(without_d_lse(base2)));

  Listing plus_infinity =
      attention_variant<EmptyLsePlusInfinity>("empty-lse-plus-inf", "an empty row's LSE is +inf");
  plus_infinity.attention_declaration.empty_lse = ATTNCHECK_EMPTY_LSE_PLUS_INF;
  catalogue.add(without_ring(plus_infinity));

  Listing mean = attention_variant<EmptyRowsMean>("empty-rows-mean", "an empty row gives the mean of V");
  mean.attention_declaration.empty_rows = ATTNCHECK_EMPTY_ROWS_MEAN;
  mean.attention_declaration.meshes = {};  // a mesh's padding would join the mean
  catalogue.add(mean);

  catalogue.add(
      one_rank("rank-contiguous", "one rank's kernel, on contiguous shards", ATTNCHECK_SHARDING_CONTIGUOUS));
  catalogue.add(one_rank("rank-zigzag", "one rank's kernel, on zigzag shards", ATTNCHECK_SHARDING_ZIGZAG));
  catalogue.add(one_rank("rank-striped", "one rank's kernel, on striped shards", ATTNCHECK_SHARDING_STRIPED));
}

}  // namespace attncheck::kernels
