// The running maximum, sums and scale of the online softmax, from one tile of keys to the next.
#include <algorithm>

#include "kernels/faults/faults.hpp"
#include "kernels/variants/row_by_row.hpp"

namespace attncheck::kernels {
namespace {

// The first tile is peeled off the loop, and has no rescale.
struct RescaleAfterProduct : Flash {
  void attend_tile(const Query& query, const KvHead& head, KeyTile tile, std::vector<float>& scores,
                   Running& running) const override {
    if (running.max == kMinusInfinity) return Flash::attend_tile(query, head, tile, scores, running);
    scores.clear();
    for (int64_t n = tile.first; n < tile.end; ++n)
      scores.push_back(sees(query, n) ? score(query, n, dot(query.q, head.k[n])) : hidden_score());
    const float highest = std::max(running.max, std::ranges::max(scores));
    const float shrink = exponential(running.max - highest);
    running.max = highest;
    running.sum *= shrink;
    accumulate(query, head, tile, scores, running);
    for (float& value : running.out) value *= shrink;
  }
};

// The shuffle that reduces the maximum is missing, and that of the row sum is not.
struct MaximumNotSharedByLanes : RowByRow {
  Running attend_row(const Query& query, const KvHead& head) const override {
    const int64_t keys = query.call.k.shape[2];
    Running row = start(query.call);
    std::vector<float> scores;
    for (int64_t lane = 0; lane < 4; ++lane) {
      Running own = start(query.call);
      for (int64_t n = 2 * lane; n < keys; n += 8)
        attend_tile(query, head, {n, std::min(keys, n + 2)}, scores, own);
      if (row.max == kMinusInfinity) row.max = own.max;
      row.sum += own.sum;
      add_scaled(row.out, 1, own.out);
    }
    return row;
  }
};

struct QueryScaledInEveryTile : RowByRow {
  float scale(const Call& /*call*/) const override { return 1; }
  Running attend_row(const Query& query, const KvHead& head) const override {
    Query scaled = query;
    Running running = start(query.call);
    std::vector<float> scores;
    for (const KeyTile& tile : key_tiles(query.call)) {
      if (skips(query, tile)) continue;
      for (float& value : scaled.q) value *= query.call.scale;
      attend_tile(scaled, head, tile, scores, running);
    }
    return running;
  }
};

}  // namespace

void add_softmax_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<RescaleAfterProduct>(
      "rescale-after-product",
      "when a later tile of 64 keys raises the running maximum, O is rescaled after that tile's P V is added "
      "and not before, so the new term shrinks too; LSE is right"));
  catalogue.add(cpu_listing<MaximumNotSharedByLanes>(
      "maximum-not-shared-by-lanes",
      "the four lanes that hold a row's keys two by two each keep their own maximum, so their sums are added "
      "at different levels; LSE takes the maximum of the first lane that sees a key"));
  catalogue.add(cpu_listing<ForwardOnly<QueryScaledInEveryTile>>(
      "q-scaled-in-every-tile",
      "the forward pass multiplies Q by the scale in place for each tile of 64 keys, so the second tile that "
      "a query visits has the scale squared, and so on"));
}

}  // namespace attncheck::kernels
