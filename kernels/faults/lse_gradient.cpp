// Mistakes with the gradient that flows in through LSE.
#include <numbers>

#include "kernels/faults/faults.hpp"

namespace attncheck::kernels {
namespace {

struct LseGradientIgnored : Flash {
  float lse_gradient(const Query& /*query*/) const override { return 0; }
};

struct LseGradientInBase2 : Flash {
  float lse_gradient(const Query& query) const override {
    return std::numbers::log2e_v<float> * Flash::lse_gradient(query);
  }
};

struct LseGradientMissesSinks : Flash {
  float sink_gradient(const Query& query, const QueryGradient& gradient) const override {
    QueryGradient own = gradient;
    own.delta += lse_gradient(query);
    return Flash::sink_gradient(query, own);
  }
};

}  // namespace

void add_lse_gradient_faults(Catalogue& catalogue) {
  const auto add = [&](const Listing& fault) { catalogue.add(also_declaring(ATTNCHECK_D_LSE, fault)); };
  add(cpu_listing<LseGradientIgnored>("dlse-ignored", "the backward pass drops d_lse"));
  add(cpu_listing<LseGradientInBase2>("dlse-in-base-2",
                                      "d_lse is multiplied by log2(e), as for an LSE in base 2"));
  add(also_declaring(kSinkFeatures, cpu_listing<LseGradientMissesSinks>(
                                        "dlse-missing-from-dsinks", "d_sinks takes Delta without d_lse")));
}

}  // namespace attncheck::kernels
