// Rows, tiles and sequences without a visible key.
#include <algorithm>

#include "kernels/faults/faults.hpp"
#include "kernels/variants/row_by_row.hpp"

namespace attncheck::kernels {
namespace {

struct DividesByZero : Flash {
  void finish(const Query& query, Running& running) const override {
    const Call& call = query.call;
    for (float& value : running.out) value /= running.sum;
    store_row(call.out, query.b, query.h, query.i, running.out);
    if (present(call.lse))
      store_element(call.lse, row_start(call.lse, query.b, query.h, query.i), log_sum_exp(running));
  }
};

struct LseIsZero : Flash {
  float log_sum_exp(const Running& running) const override {
    return running.sum == 0 ? 0 : Flash::log_sum_exp(running);
  }
};

struct RowUnwritten : Flash {
  void finish(const Query& query, Running& running) const override {
    if (query.reach.lowest <= query.reach.highest) Flash::finish(query, running);
  }
};

struct LowestForMinusInfinity : Flash {
  float hidden_score() const override { return std::numeric_limits<float>::lowest(); }
};

struct BackwardUnguarded : Flash {
  float probability(const Query& query, const QueryGradient& gradient, int64_t n, float dot) const override {
    return exponential(score(query, n, dot) - gradient.lse);
  }
};

// Hidden keys never reach the exponential; keys that a bias of -inf hides do.
struct BiasHidesFirstTile : Flash {
  void accumulate(const Query& query, const KvHead& head, KeyTile tile, std::span<const float> scores,
                  Running& running) const override {
    for (int64_t n = tile.first; n < tile.end; ++n) {
      if (!sees(query, n)) continue;
      const float weight = exponential(scores[n - tile.first] - running.max);
      running.sum += weight;
      add_scaled(running.out, as_operand(query.call, weight), head.v[n]);
    }
  }
};

// Empty rows come out right, since their sum is tested last; rows whose keys come later do not.
struct HiddenFirstTile : Flash {
  void raise_max(Running& running, float tile_max) const override {
    const float raised = std::max(running.max, tile_max);
    const float shrink = exponential(running.max - raised);
    running.max = raised;
    running.sum *= shrink;
    for (float& value : running.out) value *= shrink;
  }
  void finish(const Query& query, Running& running) const override {
    if (running.max == kMinusInfinity) running = start(query.call);
    Flash::finish(query, running);
  }
};

struct ZeroKvLenIsUnset : Flash {
  Interval reach(const Query& query) const override {
    Call call = query.call;
    if (present(call.kv_lens) && integer_at(call.kv_lens, query.b) == 0) call.kv_lens = {};
    return Flash::reach({call, query.b, query.h, query.i, query.position});
  }
};

struct CausalLimitClamped : Launcher {
  Call arguments(Call call) const override {
    call.prefix = std::max<int64_t>(call.prefix, 1);
    return call;
  }
};

struct EmptySplitMerged : SplitKv {
  void merge(const Partial& partial, Running& merged) const override {
    SplitKv::merge({partial.out, partial.lse == kMinusInfinity ? 0 : partial.lse}, merged);
  }
};

struct EmptyBatchSkipsBackward : Flash {
  void backward_head(const Call& call, int64_t b, int64_t h, const KvHead& head,
                     KvHead& sums) const override {
    if (!present(call.kv_lens) || integer_at(call.kv_lens, b) > 0)
      Flash::backward_head(call, b, h, head, sums);
  }
};

}  // namespace

void add_empty_row_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<DividesByZero>("empty-row-nan", "an empty row divides 0 by 0"));
  catalogue.add(cpu_listing<LseIsZero>("empty-lse-zero", "an empty row's LSE is 0, though -inf is declared"));
  catalogue.add(cpu_listing<RowUnwritten>(
      "empty-row-unwritten", "a query with no key in reach leaves before it writes its results"));
  catalogue.add(cpu_listing<LowestForMinusInfinity>(
      "empty-row-averages",
      "hidden keys get the lowest finite score, so an empty row averages the tiles that it visits"));
  catalogue.add(cpu_listing<BackwardUnguarded>(
      "backward-empty-row-nan",
      "in a row that a bias of -inf empties, the backward pass computes exp(-inf + inf)"));
  catalogue.add(cpu_listing<BiasHidesFirstTile>(
      "bias-hides-first-tile", "a bias of -inf on all of a row's first tile gives exp(-inf + inf)"));
  catalogue.add(cpu_listing<HiddenFirstTile>(
      "hidden-first-tile",
      "a row whose first tile is all hidden rescales by exp(-inf + inf), though later keys are visible"));
  catalogue.add(
      cpu_listing<ZeroKvLenIsUnset>("zero-kv-len-is-unset", "a kv_lens entry of 0 is taken for no limit"));
  catalogue.add(cpu_listing<CausalLimitClamped>(
      "causal-limit-clamped", "the causal limit is clamped at 0, so queries before the first key see it"));
  catalogue.add(cpu_listing<EmptySplitMerged>(
      "empty-split-merged", "a split without visible keys has an LSE of 0, and takes weight in the merge"));
  catalogue.add(cpu_listing<EmptyBatchSkipsBackward>("empty-batch-dq-unwritten",
                                                     "dQ is not written for a batch row whose kv_lens is 0"));
}

}  // namespace attncheck::kernels
