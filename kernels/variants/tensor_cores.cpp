// All seven matrix products, summed as tensor cores sum them.
#include <algorithm>
#include <array>

#include "kernels/variants/variants.hpp"

namespace attncheck::kernels {
namespace {

constexpr int64_t kStep = 16;

float toward_zero(double value) {
  const auto nearest = static_cast<float>(value);
  return std::abs(nearest) > std::abs(value) ? std::bit_cast<float>(std::bit_cast<uint32_t>(nearest) - 1)
                                             : nearest;
}

// One step: the accumulator and up to 16 exact products are aligned to the largest of them and cut off two
// bits below its last place, and their sum is cut to float32.
float add_products(float accumulator, std::span<const double> products) {
  double largest = std::abs(accumulator);
  for (const double product : products) largest = std::max(largest, std::abs(product));
  if (largest == 0) return 0;
  const double unit =
      std::bit_cast<double>(std::bit_cast<uint64_t>(largest) & (uint64_t{0x7ff} << 52)) * 0x1p-25;
  const double per_unit = 1 / unit;
  double units = std::trunc(accumulator * per_unit);
  for (const double product : products) units += std::trunc(product * per_unit);
  return toward_zero(units * unit);
}

// One step's terms of a sum of weighted rows.
class Step {
 public:
  void include(float weight, std::span<const float> row) {
    if (weight == 0) return;
    weights_[count_] = weight;
    rows_[count_++] = row.data();
  }

  void add_to(std::span<float> sums) const {
    if (count_ == 0) return;
    std::array<double, kStep> products{};
    for (size_t c = 0; c < sums.size(); ++c) {
      for (size_t term = 0; term < count_; ++term) products[term] = weights_[term] * rows_[term][c];
      sums[c] = add_products(sums[c], {products.data(), count_});
    }
  }

 private:
  std::array<double, kStep> weights_{};
  std::array<const float*, kStep> rows_{};
  size_t count_ = 0;
};

struct TruncatingSums : Flash {
  int64_t query_tile() const override { return kStep; }
  int64_t key_tile() const override { return kStep; }

  float dot(std::span<const float> a, std::span<const float> b) const override {
    std::array<double, kStep> products{};
    float sum = 0;
    for (size_t first = 0; first < a.size(); first += kStep) {
      const size_t count = std::min(products.size(), a.size() - first);
      for (size_t c = 0; c < count; ++c) products[c] = static_cast<double>(a[first + c]) * b[first + c];
      sum = add_products(sum, {products.data(), count});
    }
    return sum;
  }

  void accumulate(const Query& query, const KvHead& head, KeyTile tile, std::span<const float> scores,
                  Running& running) const override {
    Step step;
    for (int64_t n = tile.first; n < tile.end; ++n) {
      if (scores[n - tile.first] == kMinusInfinity) continue;
      const float weight = exponential(scores[n - tile.first] - running.max);
      running.sum += weight;
      step.include(as_operand(query.call, weight), head.v[n]);
    }
    step.add_to(running.out);
  }

  using QueryRows = std::vector<std::pair<Query, QueryGradient>>;

  void differentiate_block(QueryRows& rows, const KvHead& head, KeyTile tile, KvHead& sums) const {
    std::array<Step, kStep> dq_steps;
    for (int64_t n = tile.first; n < tile.end; ++n) {
      Step dk_step, dv_step;
      for (size_t row = 0; row < rows.size(); ++row) {
        const auto& [query, gradient] = rows[row];
        if (!sees(query, n)) continue;
        const float product = dot(query.q, head.k[n]);
        const Pair pair{n, product, probability(query, gradient, n, product), dot(gradient.d_out, head.v[n])};
        const float ds = score_gradient(query, gradient, pair);
        dq_steps[row].include(ds, head.k[n]);
        dk_step.include(ds, query.q);
        dv_step.include(as_operand(query.call, pair.p), gradient.d_out);
      }
      dk_step.add_to(sums.k[n]);
      dv_step.add_to(sums.v[n]);
    }
    for (size_t row = 0; row < rows.size(); ++row) dq_steps[row].add_to(rows[row].second.dq);
  }

  void backward_queries(const Call& call, int64_t b, int64_t h, int64_t first, int64_t end,
                        const KvHead& head, KvHead& sums) const override {
    QueryRows rows;
    for (int64_t i = first; i < end; ++i) {
      const Query query = load_query(call, b, h, i);
      rows.emplace_back(query, start_gradient(query));
    }
    for (const KeyTile& tile : key_tiles(call)) differentiate_block(rows, head, tile, sums);
    for (const auto& [query, gradient] : rows) store_row(call.dq, b, h, query.i, gradient.dq);
  }
};

}  // namespace

void add_tensor_core_variants(Catalogue& catalogue) {
  catalogue.add(only_for_types(
      ATTNCHECK_BF16 | ATTNCHECK_FP16,
      attention_variant<TruncatingSums>(
          "truncating-sums", "products are added 16 at a time and truncated, as on tensor cores")));
}

}  // namespace attncheck::kernels
