// Held-out faults in the gradients.
#include <bit>
#include <vector>

#include "kernels/faults/rare/rare.hpp"

namespace attncheck::kernels {
namespace {

// The backward pass was written for training decoders, and never reads the flag.
struct AlwaysCausal : Launcher {
  Call arguments(Call call) const override {
    call.causal = 1;
    return call;
  }
};

// The loads from the contiguous copies of O and dO are bounded by the head's end, and not by the row's.
struct DeltaRunsIntoNextRow : Flash {
  QueryGradient start_gradient(const Query& query) const override {
    const Call& call = query.call;
    QueryGradient gradient = Flash::start_gradient(query);
    if (present(call.q_positions) || query.i + 1 == call.q.shape[2]) return gradient;
    const size_t spare = std::bit_ceil(gradient.d_out.size()) - gradient.d_out.size();
    std::vector<float> out(spare), d_out(spare);
    load_row(call.out, query.b, query.h, query.i + 1, out);
    load_row(call.d_out, query.b, query.h, query.i + 1, d_out);
    gradient.delta += dot(d_out, out);
    return gradient;
  }
};

// Starting the accumulator at -Delta saves a subtraction, but only one block may do so.
struct DeltaInEveryChannelBlock : Flash {
  float score_gradient(const Query& query, const QueryGradient& gradient, const Pair& pair) const override {
    Pair own = pair;
    for (int64_t first = 128; first < query.call.v.shape[3]; first += 128) own.dp -= gradient.delta;
    return Flash::score_gradient(query, gradient, own);
  }
};

// The pointer is formed beside those of dK and dV, before the loop over a group's query heads.
struct BiasGradientByKvHead : Flash {
  void backward(const Call& call, attncheck_context& context) const override {
    if (!present(call.d_bias) || present(call.q_positions)) return Flash::backward(call, context);
    Call others = call;
    others.d_bias = {};
    Flash::backward(others, context);
    BiasSums sums(call.d_bias);
    for (int64_t b = 0; b < call.q.shape[0]; ++b) {
      for (int64_t h = 0; h < call.q.shape[1]; ++h) {
        const int64_t kv_head = kv_head_of(call, h);
        const KvHead head = load_kv_head(call, b, kv_head);
        for (int64_t i = 0; i < call.q.shape[2]; ++i)
          add_bias_row(load_query(call, b, h, i), head, sums.row(b, kv_head, i));
      }
    }
    store_bias_gradient(call, sums);
  }
};

}  // namespace

void add_rare_backward_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<BackwardOnly<AlwaysCausal>>(
      "backward-always-causal",
      "the backward pass applies the causal mask even in a call that has none, so the terms of the keys "
      "after a query's position are missing from dQ, dK and dV; O and LSE are right"));
  catalogue.add(cpu_listing<DeltaRunsIntoNextRow>(
      "delta-runs-into-next-row",
      "on one device, Delta is summed over Dv rounded up to a power of two without a mask on the "
      "channels, so for all but a head's last query it also takes in dO * O of the next query's first "
      "channels, in dQ and dK; dV is right"));
  catalogue.add(cpu_listing<DeltaInEveryChannelBlock>(
      "delta-in-every-channel-block",
      "dP is summed in blocks of 128 channels, each of whose accumulators starts at -Delta, so when Dv "
      "is above 128 Delta is subtracted once for each block, in dQ and dK; dV is right"));
  catalogue.add(also_declaring(
      ATTNCHECK_D_BIAS,
      cpu_listing<BiasGradientByKvHead>(
          "dbias-by-kv-head",
          "on one device with GQA and a bias for each head, head h adds its terms to head h / group of "
          "d_bias, so the first Hkv heads hold the sums of whole groups and the others are 0; the other "
          "gradients are right")));
}

}  // namespace attncheck::kernels
