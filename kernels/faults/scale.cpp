// A scale that is nearly right.
#include "kernels/faults/faults.hpp"

namespace attncheck::kernels {
namespace {

struct ScaleOnePercentHigh : Flash {
  float scale(const Call& call) const override { return 1.01F * call.scale; }
};

}  // namespace

// In BF16 and without LSE or gradients, where the error is hardest to tell from a rounding.
void add_scale_faults(Catalogue& catalogue) {
  Listing listing = cpu_listing<ScaleOnePercentHigh>("scale-one-percent-high", "the scale is 1% too large");
  listing.rope = nullptr;
  listing.backward = false;
  listing.attention_declaration.dtypes = ATTNCHECK_BF16;
  listing.attention_declaration.features =
      ATTNCHECK_SCALE | ATTNCHECK_CAUSAL | ATTNCHECK_GQA | ATTNCHECK_CROSS;
  listing.attention_declaration.meshes = {};
  catalogue.add(listing);
}

}  // namespace attncheck::kernels
