// Sinks added to a kernel that was written without them.
#include <algorithm>

#include "kernels/variants/variants.hpp"

namespace attncheck::kernels {
namespace {

// `sink` is finite.
float with_sink(float lse, float sink) {
  return std::max(lse, sink) + std::log1p(std::exp(-std::abs(lse - sink)));
}

struct SinkAfterwards : Flash {
  void add_sink(const Query& query, Running& running) const override {
    const float lse = log_sum_exp(running);
    const float inverse = running.sum == 0 ? 0 : 1 / running.sum;
    const float sigmoid = 1 / (1 + std::exp(sink(query) - lse));
    for (float& value : running.out) value = rounded(query.call.out.dtype, value * inverse) * sigmoid;
    running.max = with_sink(lse, sink(query));
    running.sum = 1;
  }
};

struct SinkOutsideLse : Flash {
  void finish(const Query& query, Running& running) const override {
    const attncheck_tensor& lse = query.call.lse;
    const float of_keys = log_sum_exp(running);
    Flash::finish(query, running);
    if (present(lse)) store_element(lse, row_start(lse, query.b, query.h, query.i), of_keys);
  }
  QueryGradient start_gradient(const Query& query) const override {
    QueryGradient gradient = Flash::start_gradient(query);
    if (present(query.call.sinks)) gradient.lse = with_sink(gradient.lse, sink(query));
    return gradient;
  }
};

}  // namespace

void add_sink_variants(Catalogue& catalogue) {
  catalogue.add(attention_variant<SinkAfterwards>(
      "sink-afterwards", "the rounded O is multiplied by sigmoid(LSE - sink), and rounded again"));

  Listing outside = attention_variant<SinkOutsideLse>("sink-outside-lse", "LSE is over the keys alone");
  catalogue.add(without_ring(also_declaring(ATTNCHECK_SINK_OUTSIDE_LSE, without_d_lse(outside))));
}

}  // namespace attncheck::kernels
