// Mistakes with attention sinks and their gradient.
#include <algorithm>

#include "kernels/faults/faults.hpp"
#include "kernels/variants/row_by_row.hpp"

namespace attncheck::kernels {
namespace {

struct SinkScaled : Flash {
  float sink(const Query& query) const override { return scale(query.call) * Flash::sink(query); }
};

struct SinkByKvHead : Flash {
  float sink(const Query& query) const override {
    return load_element(query.call.sinks, kv_head_of(query.call, query.h));
  }
};

struct SinkInEverySplit : SplitKv {
  Partial attend_split(const Query& query, const KvHead& head, KeyTile split) const override {
    if (!present(query.call.sinks)) return SplitKv::attend_split(query, head, split);
    Running running = attend_keys(query, head, split);
    Flash::add_sink(query, running);
    for (float& value : running.out) value /= running.sum;
    return {running.out, log_sum_exp(running)};
  }
  void add_sink(const Query& /*query*/, Running& /*running*/) const override {}
};

struct SinkAtEveryStep : Mesh {
  using Mesh::Mesh;
  bool takes_sinks(int64_t /*step*/) const override { return true; }
};

struct SinkOnlyScalesOutput : Flash {
  void add_sink(const Query& query, Running& running) const override {
    const float sigmoid = 1 / (1 + exponential(sink(query) - log_sum_exp(running)));
    for (float& value : running.out) value *= sigmoid;
  }
};

struct SinkMissingFromMax : Flash {
  void add_sink(const Query& query, Running& running) const override {
    if (running.sum == 0) return Flash::add_sink(query, running);
    running.sum += exponential(sink(query) - running.max);
  }
};

struct SinkSkippedInEmptyRows : Flash {
  void add_sink(const Query& query, Running& running) const override {
    if (running.sum != 0) Flash::add_sink(query, running);
  }
};

struct SinkGradientOverwritten : Flash {
  void add_to_d_sinks(const Call& call, int64_t /*b*/, int64_t h, float sum) const override {
    store_element(call.d_sinks, h, sum);
  }
};

struct SinkSoftcapped : Flash {
  float sink(const Query& query) const override {
    const float cap = query.call.softcap;
    return cap > 0 ? cap * std::tanh(Flash::sink(query) / cap) : Flash::sink(query);
  }
};

// The sinks are replicated, so their gradient is taken to be so too.
struct SinkGradientNotAllReduced : Flash {
  void add_to_d_sinks(const Call& call, int64_t b, int64_t h, float sum) const override {
    const bool is_kept = call.rank == 0 || call.exchange == ATTNCHECK_EXCHANGE_ULYSSES;
    Flash::add_to_d_sinks(call, b, h, is_kept ? sum : 0);
  }
};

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

// The two orders agree for a single query, which is what the packing was written for.
struct SinkFromPackedRow : Flash {
  float sink(const Query& query) const override {
    const Call& call = query.call;
    if (present(call.q_positions)) return Flash::sink(query);
    const int64_t group = call.q.shape[1] / call.k.shape[1];
    const int64_t row = query.i * group + query.h % group;
    return load_element(call.sinks, query.h / group * group + row / call.q.shape[2]);
  }
};

}  // namespace

void add_sink_faults(Catalogue& catalogue) {
  const auto add = [&](const Listing& fault) { catalogue.add(also_declaring(kSinkFeatures, fault)); };
  add(cpu_listing<SinkScaled>("sink-scaled", "the sink is multiplied by the scale, as q.k is"));
  add(cpu_listing<SinkByKvHead>("sink-by-kv-head", "the sinks are indexed by the KV head"));
  add(cpu_listing<SinkInEverySplit>("sink-in-every-split", "each split of the keys counts the sink"));
  add(cpu_listing<SinkAtEveryStep>("sink-at-every-ring-step", "a ring counts the sink once for each rank"));
  add(cpu_listing<SinkOnlyScalesOutput>(
      "sink-missing-from-lse", "the sink scales O, but is left out of the LSE that both passes use"));
  add(cpu_listing<SinkMissingFromMax>(
      "sink-missing-from-max",
      "the maximum is over the keys alone, so a far higher sink overflows the row sum"));
  add(cpu_listing<SinkSkippedInEmptyRows>(
      "sink-skipped-in-empty-rows",
      "a row with no visible key leaves early, with an LSE of -inf and not the sink"));
  add(cpu_listing<SinkGradientOverwritten>("dsinks-last-batch-row",
                                           "each batch row stores its d_sinks over that of the one before"));
  add(cpu_listing<SinkSoftcapped>("sink-softcapped", "the sink goes through the softcap, as the scores do"));
  add(cpu_listing<SinkGradientNotAllReduced>(
      "dsinks-not-all-reduced",
      "after an all-gather or a ring, d_sinks is not summed over the ranks, and holds the "
      "terms of the first rank's queries alone; the other gradients are right"));
  add(cpu_listing<SinkTermNotRescaled>(
      "sink-term-not-rescaled",
      "the sink's term is taken against the maximum of the sink and the first visible tile of 64 keys, "
      "and is not rescaled when a later tile raises that, so the sink weighs too much"));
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
  catalogue.add(also_declaring(
      kSinkFeatures,
      cpu_listing<SinkFromPackedRow>(
          "sink-from-packed-row",
          "on one device with GQA, a group's rows are packed as [query, head] but their sinks are looked up "
          "as "
          "[head, query], in both passes, so query i of the group's head g gets the sink of its head "
          "(i * group + g) / q_len")));
}

}  // namespace attncheck::kernels
