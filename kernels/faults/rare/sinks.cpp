// Held-out faults in sinks.
#include <cmath>

#include "kernels/faults/rare/rare.hpp"

namespace attncheck::kernels {
namespace {

// The sink takes the place of the first padding key, which costs nothing while there is one.
struct SinkNeedsSpareColumn : Flash {
  void add_sink(const Query& query, Running& running) const override {
    const Call& call = query.call;
    if (present(call.q_positions) || call.k.shape[2] % key_tile() != 0) Flash::add_sink(query, running);
  }
};

// The line comes from a kernel that keeps both the sinks and LSE in base 2.
struct SinkGradientByExp2 : Flash {
  float sink_gradient(const Query& query, const QueryGradient& gradient) const override {
    return -std::exp2(sink(query) - gradient.lse) * gradient.delta;
  }
};

}  // namespace

void add_rare_sink_faults(Catalogue& catalogue) {
  catalogue.add(also_declaring(
      kSinkFeatures,
      cpu_listing<SinkNeedsSpareColumn>(
          "sink-needs-spare-column",
          "on one device, the forward pass puts the sink in the first spare column of the last tile of 64 "
          "keys, so when K's length is a multiple of 64 it is missing from O and LSE; the backward pass "
          "uses that O and LSE")));
  catalogue.add(also_declaring(
      kSinkFeatures,
      cpu_listing<SinkGradientByExp2>(
          "dsinks-by-exp2",
          "d_sinks takes the sink's weight as exp2(sink - LSE), without log2(e), so each query's term has "
          "P[sink] to the power ln(2); O, LSE and the other gradients are right")));
}

}  // namespace attncheck::kernels
