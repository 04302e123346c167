// Held-out faults in sinks.
#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

// The sink is added after a kernel that has none, as is usual round FlexAttention.
struct SinkGateReversed : Flash {
  void add_sink(const Query& query, Running& running) const override {
    if (running.sum == 0 || present(query.call.q_positions)) return Flash::add_sink(query, running);
    const float gate = 1 / (1 + exponential(log_sum_exp(running) - sink(query)));
    Running with_sink{running.max, running.sum, {}};
    Flash::add_sink(query, with_sink);
    for (float& value : running.out) value = value / running.sum * gate * with_sink.sum;
    running.max = with_sink.max;
    running.sum = with_sink.sum;
  }
};

struct SinkGradientTimesScale : Flash {
  float sink_gradient(const Query& query, const QueryGradient& gradient) const override {
    return scale(query.call) * Flash::sink_gradient(query, gradient);
  }
};

}  // namespace

void add_held_out_sink_faults(Catalogue& catalogue) {
  catalogue.add(also_declaring(
      kSinkFeatures,
      cpu_listing<SinkGateReversed>(
          "sink-gate-reversed",
          "on one device, the sink is applied to the keys' O as a gate of sigmoid(sink - their LSE), and not "
          "sigmoid(their LSE - sink), so O has the sink's share of the weight and not the keys'; LSE is "
          "right, and the backward pass takes Delta from that O")));
  catalogue.add(also_declaring(kSinkFeatures, cpu_listing<SinkGradientTimesScale>(
                                                  "dsinks-times-scale",
                                                  "d_sinks is multiplied by the scale, as dS is, though the "
                                                  "sink is not scaled; the other gradients are right")));
}

}  // namespace attncheck::kernels
