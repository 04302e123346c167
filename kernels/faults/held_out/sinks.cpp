// Held-out faults in sinks.
#include <algorithm>

#include "kernels/faults/held_out/held_out.hpp"
#include "kernels/variants/sequence_splits.hpp"

namespace attncheck::kernels {
namespace {

// The term waits in a register of its own until the row sum is complete.
struct SinkTermNotRescaled : RowByRow {
  Running attend_row(const Query& query, const KvHead& head) const override {
    Running running = start(query.call);
    std::vector<float> scores;
    first_max = kMinusInfinity;
    for (const KeyTile& tile : key_tiles(query.call)) {
      if (!skips(query, tile)) attend_tile(query, head, tile, scores, running);
      if (first_max == kMinusInfinity) first_max = running.max;
    }
    return running;
  }
  void add_sink(const Query& query, Running& running) const override {
    raise_max(running, sink(query));
    running.sum += exponential(sink(query) - std::max(first_max, sink(query)));
  }
  mutable float first_max = kMinusInfinity;
};

}  // namespace

void add_held_out_sink_faults(Catalogue& catalogue) {
  catalogue.add(also_declaring(
      kSinkFeatures,
      cpu_listing<SinkTermNotRescaled>(
          "sink-term-not-rescaled",
          "the sink's term is taken against the maximum of the sink and the first visible tile of 64 keys, "
          "and is not rescaled when a later tile raises that, so the sink weighs too much")));
}

}  // namespace attncheck::kernels
