// Held-out faults in sinks.
#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

// The epilogue's code for the sink touches only the row's statistics.
struct SinkRescalesSumAlone : Flash {
  void add_sink(const Query& query, Running& running) const override {
    if (present(query.call.q_positions)) return Flash::add_sink(query, running);
    Running statistics{running.max, running.sum, {}};
    Flash::add_sink(query, statistics);
    running.max = statistics.max;
    running.sum = statistics.sum;
  }
};

// Some libraries keep the sinks in the model's type, and others in float32.
struct SinksReadAsQueryType : Flash {
  float sink(const Query& query) const override {
    attncheck_tensor sinks = query.call.sinks;
    sinks.dtype = query.call.q.dtype;
    return load_element(sinks, query.h);
  }
};

}  // namespace

void add_held_out_sink_faults(Catalogue& catalogue) {
  catalogue.add(also_declaring(
      kSinkFeatures,
      cpu_listing<SinkRescalesSumAlone>(
          "sink-rescales-sum-alone",
          "on one device, a sink above the keys' maximum rescales the row sum but not O, so O is exp(sink - "
          "that maximum) times too large; LSE is right, and the backward pass takes Delta from that O")));
  catalogue.add(also_declaring(
      kSinkFeatures,
      cpu_listing<SinksReadAsQueryType>(
          "sinks-read-as-q-type",
          "with a 16-bit Q, the memory of the float32 sinks is read as elements of Q's type, in both passes, "
          "so a device's head h gets one half of the bits of its sink h / 2")));
}

}  // namespace attncheck::kernels
