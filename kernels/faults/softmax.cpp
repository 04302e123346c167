// The running maximum, sums and scale of the online softmax, from one tile of keys to the next.
#include <algorithm>
#include <utility>
#include <vector>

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

struct ValuePointerNeverAdvanced : Flash {
  KvHead load_kv_head(const Call& call, int64_t b, int64_t kv_head) const override {
    KvHead head = Flash::load_kv_head(call, b, kv_head);
    for (int64_t n = key_tile(); n < call.k.shape[2]; ++n)
      load_row(call.v, b, kv_head, n % key_tile(), head.v[n]);
    return head;
  }
};

// The first FlashAttention has two factors, and this keeps only that of the old sums.
struct WeightsAgainstTileMaximum : Flash {
  void accumulate(const Query& query, const KvHead& head, KeyTile tile, std::span<const float> scores,
                  Running& running) const override {
    const float running_max = std::exchange(running.max, std::ranges::max(scores));
    Flash::accumulate(query, head, tile, scores, running);
    running.max = running_max;
  }
};

// The flag that zeroes the accumulator for the first product is never cleared.
struct ProductReplacesAccumulator : Flash {
  void accumulate(const Query& query, const KvHead& head, KeyTile tile, std::span<const float> scores,
                  Running& running) const override {
    std::ranges::fill(running.out, 0.0F);
    Flash::accumulate(query, head, tile, scores, running);
  }
};

// The warp's vote to skip a needless rescale uses all() for any().
struct RescaleVoteNeedsAllRows : Flash {
  void raise_max(Running& running, float tile_max) const override {
    Running statistics{running.max, running.sum, {}};
    Flash::raise_max(rescales ? running : statistics, tile_max);
    if (!rescales) running = {statistics.max, statistics.sum, std::move(running.out)};
  }
  bool rises(const Query& query, const KvHead& head, KeyTile tile, float max) const {
    for (int64_t n = tile.first; n < tile.end; ++n) {
      if (sees(query, n) && score(query, n, dot(query.q, head.k[n])) > max) return true;
    }
    return false;
  }
  void forward_head(const Call& call, int64_t b, int64_t h) const override {
    const KvHead head = load_kv_head(call, b, kv_head_of(call, h));
    std::vector<float> scores;
    for (int64_t first = 0; first < call.q.shape[2]; first += query_tile()) {
      std::vector<std::pair<Query, Running>> rows;
      for (int64_t i = first; i < std::min(call.q.shape[2], first + query_tile()); ++i)
        rows.emplace_back(load_query(call, b, h, i), start(call));
      for (const KeyTile& tile : key_tiles(call)) {
        rescales = std::ranges::all_of(
            rows, [&](const auto& row) { return rises(row.first, head, tile, row.second.max); });
        for (auto& [query, running] : rows) {
          if (!skips(query, tile)) attend_tile(query, head, tile, scores, running);
        }
      }
      for (auto& [query, running] : rows) finish(query, running);
    }
  }
  mutable bool rescales = true;
};

struct ProductStepsRoundedDown : Flash {
  float dot(std::span<const float> a, std::span<const float> b) const override {
    const size_t channels = a.size() > 32 ? a.size() / 32 * 32 : a.size();
    return Flash::dot(a.first(channels), b.first(channels));
  }
};

struct MaximumUpdatedBeforeFactor : Flash {
  void raise_max(Running& running, float tile_max) const override {
    running.max = std::max(running.max, tile_max);
  }
};

// The level cancels in the end, so this is right until a sum overflows.
struct MaximumFollowsEachTile : Flash {
  void raise_max(Running& running, float tile_max) const override {
    if (tile_max == kMinusInfinity) return;
    const float factor = exponential(running.max - tile_max);
    running.max = tile_max;
    running.sum *= factor;
    for (float& value : running.out) value *= factor;
  }
};

struct BiasPointerNeverAdvanced : Flash {
  float bias(const Query& query, int64_t n) const override {
    return Flash::bias(query, present(query.call.kv_positions) ? n : n % key_tile());
  }
};

// Lane t holds columns 2t and 2t + 1 of an accumulator, but t and t + 4 of a 32-bit operand. In 16 bits the
// two layouts agree.
struct WeightsInAccumulatorLayout : Flash {
  KvHead load_kv_head(const Call& call, int64_t b, int64_t kv_head) const override {
    KvHead head = Flash::load_kv_head(call, b, kv_head);
    if (call.q.dtype != ATTNCHECK_FP32 || present(call.kv_positions)) return head;
    const int64_t keys = call.k.shape[2];
    for (int64_t n = 0; n < keys; ++n) {
      const int64_t met = n / 8 * 8 + n % 8 / 2 + n % 2 * 4;
      std::ranges::fill(head.v[n], 0.0F);
      if (met < keys) load_row(call.v, b, kv_head, met, head.v[n]);
    }
    return head;
  }
};

// The two loops meet exactly only when a block of queries starts on a tile.
struct CausalLoopsOverlap : Flash {
  void accumulate(const Query& query, const KvHead& head, KeyTile tile, std::span<const float> scores,
                  Running& running) const override {
    const Call& call = query.call;
    Flash::accumulate(query, head, tile, scores, running);
    if (call.causal == 0 || present(call.q_positions)) return;
    const int64_t diagonal = query_position(call, query.i / query_tile() * query_tile());
    if (tile.first < diagonal && diagonal < tile.first + key_tile())
      Flash::accumulate(query, head, {tile.first, std::min(tile.end, diagonal)}, scores, running);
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
  catalogue.add(cpu_listing<ForwardOnly<ValuePointerNeverAdvanced>>(
      "v-pointer-never-advanced",
      "the forward pass advances K's pointer from one tile of 64 keys to the next but never V's, so key n's "
      "weight meets value n mod 64; LSE is right"));
  catalogue.add(cpu_listing<WeightsAgainstTileMaximum>(
      "weights-against-tile-maximum",
      "each tile of 64 keys takes its weights against its own maximum, and adds them to O and the row sum "
      "without the factor exp(that maximum - the running one), so a tile that is lower than an earlier one "
      "weighs too much and LSE is too high"));
  catalogue.add(cpu_listing<ProductReplacesAccumulator>(
      "pv-replaces-accumulator",
      "the product P V of each tile of 64 keys replaces O's sums and does not add to them, so O has only the "
      "terms of the last tile that the query visits, over the whole row sum; LSE is right"));
  catalogue.add(cpu_listing<RescaleVoteNeedsAllRows>(
      "rescale-vote-needs-all-rows",
      "a block of 32 queries rescales O only if a tile of 64 keys raises the maximum of all of its rows, and "
      "not of any, so otherwise the earlier terms of the rows that rose stay too large; the row sums and LSE "
      "are right"));
  catalogue.add(cpu_listing<ForwardOnly<ProductStepsRoundedDown>>(
      "qk-steps-rounded-down",
      "above a head dim of 32, the forward pass takes q.k in D / 32 steps of 32 channels, rounded down, so "
      "the channels after the last whole 32 are left out"));
  catalogue.add(cpu_listing<MaximumUpdatedBeforeFactor>(
      "maximum-updated-before-factor",
      "the running maximum is updated before the factor exp(old - new) is formed, so that is always 1, "
      "and when a later tile of 64 keys raises the maximum neither O nor the row sum is rescaled; "
      "earlier tiles weigh too much, and LSE is too high"));
  catalogue.add(cpu_listing<MaximumFollowsEachTile>(
      "maximum-follows-each-tile",
      "the running maximum is replaced by that of each tile of 64 keys with a visible key, even a lower "
      "one, so the rescaled O and row sum overflow when a tile's scores are all some 85 or more below an "
      "earlier one's"));
  catalogue.add(cpu_listing<ForwardOnly<BiasPointerNeverAdvanced>>(
      "bias-pointer-never-advanced",
      "on one device, the forward pass does not advance the bias's pointer from one tile of 64 keys to "
      "the next, so key n gets the bias of key n mod 64"));
  catalogue.add(cpu_listing<ForwardOnly<WeightsInAccumulatorLayout>>(
      "p-in-accumulator-layout",
      "on one device in float32, the forward pass feeds P to the product with V in the accumulator's "
      "register layout, so of every eight keys the weights meet values 0, 4, 1, 5, 2, 6, 3 and 7, or "
      "zeros past the last; LSE is right"));
  catalogue.add(cpu_listing<CausalLoopsOverlap>(
      "causal-loops-overlap",
      "on one device, the causal forward pass ends its first loop at the position of the first of a "
      "block of 32 queries, but starts its loop over the diagonal at that position rounded down to a "
      "tile of 64, so the visible keys between the two count twice in O and LSE"));
}

}  // namespace attncheck::kernels
