// Fast paths and shortcuts of every kind, each right on the usual calls and wrong on a few.
#include <algorithm>
#include <array>
#include <map>

#include "kernels/faults/faults.hpp"
#include "kernels/variants/row_by_row.hpp"

namespace attncheck::kernels {
namespace {

struct WideWindowDropped : Launcher {
  Call arguments(Call call) const override {
    if (call.ranks <= 1 && call.window_right >= call.k.shape[2]) call.window_right = -1;
    return call;
  }
};

struct AlibiIgnoresAlignment : Flash {
  float alibi(const Query& query, int64_t n) const override {
    const int64_t distance = query.position - query.call.q_offset - key_position(query.call, n);
    return load_element(query.call.alibi_slopes, query.h) * static_cast<float>(std::abs(distance));
  }
};

struct PrefixTilesSkipped : Flash {
  bool skips(const Query& query, KeyTile tile) const override {
    const bool above_diagonal =
        query.call.causal != 0 && !present(query.call.kv_positions) && tile.first > query.position + 127;
    return above_diagonal || Flash::skips(query, tile);
  }
};

struct ScaleSignLost : Flash {
  float scale(const Call& call) const override { return std::abs(call.scale); }
};

struct WideSoftcapSkipped : Launcher {
  Call arguments(Call call) const override {
    if (call.softcap > 50) call.softcap = 0;
    return call;
  }
};

struct Window16Bit : Launcher {
  Call arguments(Call call) const override {
    if (call.window_left >= 0) call.window_left = static_cast<uint16_t>(call.window_left);
    return call;
  }
};

struct TileCount8Bit : Flash {
  std::vector<KeyTile> key_tiles(const Call& call) const override {
    std::vector<KeyTile> tiles = Flash::key_tiles(call);
    tiles.resize(static_cast<uint8_t>(tiles.size()));
    return tiles;
  }
};

struct LastWaveDropped : Flash {
  static constexpr int64_t kProcessors = 132;
  void forward_head(const Call& call, int64_t b, int64_t h) const override {
    const int64_t heads = call.q.shape[0] * call.q.shape[1];
    const int64_t waves = std::max<int64_t>(1, heads / kProcessors);
    if (b * call.q.shape[1] + h < waves * kProcessors) Flash::forward_head(call, b, h);
  }
};

struct RingWrapsByMask : Mesh {
  using Mesh::Mesh;
  int64_t visitor(int64_t rank, int64_t step, int64_t ranks) const override {
    return (rank - step) & (ranks - 1);
  }
};

struct MergeAgainstFirstSplit : SplitKv {
  int64_t split_length(int64_t /*keys*/) const override { return 256; }
  void merge(const Partial& partial, Running& merged) const override {
    if (partial.lse == kMinusInfinity) return;
    if (merged.max == kMinusInfinity) merged.max = partial.lse;
    const float weight = exponential(partial.lse - merged.max);
    merged.sum += weight;
    add_scaled(merged.out, weight, partial.out);
  }
};

struct BatchFoldedIntoHeads : Launcher {
  Call arguments(Call call) const override {
    const bool heads_outside_rows = call.v.stride[1] >= call.v.shape[2] * call.v.stride[2];
    if (heads_outside_rows && call.v.shape[1] > 1)
      call.v.stride[0] = std::min(call.v.stride[0], call.v.shape[1] * call.v.stride[1]);
    return call;
  }
};

struct MaskKeysAssumedAdjacent : Launcher {
  Call arguments(Call call) const override {
    call.mask.stride[3] = std::min<int64_t>(call.mask.stride[3], 1);
    return call;
  }
};

struct AlignedPathIgnoresKvLens : Launcher {
  Call arguments(Call call) const override {
    if (call.q.shape[2] % 64 == 0 && call.k.shape[2] % 64 == 0 && call.ranks <= 1) call.kv_lens = {};
    return call;
  }
};

struct TunedPathIgnoresSoftcap : Launcher {
  Call arguments(Call call) const override {
    if (call.q.shape[3] == 128 && call.q.dtype == ATTNCHECK_FP16 && call.causal != 0) call.softcap = 0;
    return call;
  }
};

struct InteriorTileUnmasked : Flash {
  bool sees(const Query& query, int64_t n) const override {
    const bool interior = !present(query.call.kv_positions) && n % key_tile() == 0 &&
                          n == query.reach.lowest - 1 && n + key_tile() - 1 <= query.reach.highest;
    if (!interior) return Flash::sees(query, n);
    Query wider = query;
    wider.reach.lowest = n;
    return Flash::sees(wider, n);
  }
};

struct PackedRowsAsPositions : Flash {
  Query load_query(const Call& call, int64_t b, int64_t h, int64_t i) const override {
    Query query = Flash::load_query(call, b, h, i);
    const int64_t group = call.q.shape[1] / call.k.shape[1];
    if (call.q.shape[2] > 8 || group < 4 || present(call.q_positions)) return query;
    query.position = i * group + call.q_offset;
    query.reach = reach(query);
    return query;
  }
};

struct WideRowsLoseTail : Flash {
  int64_t channel_lanes(int64_t channels) const override {
    return channels > 128 ? channels / 16 * 16 : channels;
  }
};

struct LowBiasHides : Flash {
  float bias(const Query& query, int64_t n) const override {
    const float value = Flash::bias(query, n);
    return value <= -1e4F ? kMinusInfinity : value;
  }
};

struct ProductsSaturate : Flash {
  float score(const Query& query, int64_t n, float dot) const override {
    return Flash::score(query, n, std::clamp(dot, -65504.0F, 65504.0F));
  }
};

struct DeltaNarrowed : Flash {
  QueryGradient start_gradient(const Query& query) const override {
    QueryGradient gradient = Flash::start_gradient(query);
    gradient.delta = rounded(ATTNCHECK_BF16, gradient.delta);
    return gradient;
  }
};

struct GradientsClipped : Flash {
  float score_gradient(const Query& query, const QueryGradient& gradient, const Pair& pair) const override {
    return std::clamp(Flash::score_gradient(query, gradient, pair), -448.0F, 448.0F);
  }
};

// A plan's key holds the shapes, and whether there is a window.
struct PlanKeepsWindowWidth : Launcher {
  Call arguments(Call call) const override {
    if (call.window_left < 0) return call;
    const std::array key{call.q.shape[1], call.q.shape[2], call.k.shape[2], call.q.shape[3]};
    call.window_left = plans.try_emplace(key, call.window_left).first->second;
    return call;
  }
  mutable std::map<std::array<int64_t, 4>, int64_t> plans;
};

struct KvLensCachedByAddress : Launcher {
  Call arguments(Call call) const override {
    if (!present(call.kv_lens)) return call;
    const auto* given = static_cast<const int32_t*>(call.kv_lens.data);
    if (given != address || std::ssize(lengths) != call.q.shape[0])
      lengths.assign(given, given + call.q.shape[0]);
    address = given;
    call.kv_lens.data = lengths.data();
    return call;
  }
  mutable const int32_t* address = nullptr;
  mutable std::vector<int32_t> lengths;
};

struct PaddedKeyGradientsUnwritten : Flash {
  void store_key_gradients(const Call& call, int64_t b, int64_t kv_head, const KvHead& sums) const override {
    Call valid = call;
    if (present(call.kv_lens) && !present(call.kv_positions))
      valid.k.shape[2] = std::min(call.k.shape[2], round_up(integer_at(call.kv_lens, b), 128));
    Flash::store_key_gradients(valid, b, kv_head, sums);
  }
};

struct EmptyTileEndsTheRow : RowByRow {
  Running attend_row(const Query& query, const KvHead& head) const override {
    Running running = start(query.call);
    std::vector<float> scores;
    for (const KeyTile& tile : key_tiles(query.call)) {
      if (skips(query, tile)) continue;
      attend_tile(query, head, tile, scores, running);
      const bool past_the_end = running.sum > 0 && std::ranges::max(scores) == kMinusInfinity;
      if (past_the_end && !present(query.call.kv_positions)) break;
    }
    return running;
  }
};

// The decode kernel also takes the few tokens of a speculative draft.
struct DraftTokensSeeEachOther : Flash {
  Interval reach(const Query& query) const override {
    const Call& call = query.call;
    Interval keys = Flash::reach(query);
    if (call.per_sequence != 0 && call.causal != 0 && integer_at(call.q_lens, query.b) <= 4)
      keys.highest = integer_at(call.kv_lens, query.b) - 1;
    return keys;
  }
};

}  // namespace

void add_shortcut_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<WideWindowDropped>(
      "wide-window-dropped",
      "a right window of at least kv_len is taken for open, though a query can stand before the first key"));
  catalogue.add(cpu_listing<AlibiIgnoresAlignment>(
      "alibi-ignores-alignment", "ALiBi measures distances top-left, whatever the alignment"));
  catalogue.add(cpu_listing<BackwardOnly<PrefixTilesSkipped>>(
      "backward-prefix-tiles-skipped",
      "the backward pass skips tiles far above the diagonal, even inside the prefix"));
  catalogue.add(cpu_listing<ScaleSignLost>("scale-sign-lost", "a negative scale loses its sign"));
  catalogue.add(cpu_listing<WideSoftcapSkipped>("wide-softcap-skipped",
                                                "a softcap above 50 is taken to have no effect"));
  catalogue.add(cpu_listing<Window16Bit>("window-16-bit", "the window's left side is held in 16 bits"));
  catalogue.add(cpu_listing<TileCount8Bit>("tile-count-8-bit", "the number of key tiles is held in 8 bits"));
  catalogue.add(cpu_listing<LastWaveDropped>(
      "last-wave-dropped", "a persistent grid of 132 blocks leaves out its last, partial wave of heads"));
  catalogue.add(cpu_listing<RingWrapsByMask>(
      "ring-wraps-by-mask", "the ring wraps with a bit mask, which needs a power of two of ranks"));
  catalogue.add(cpu_listing<MergeAgainstFirstSplit>(
      "merge-against-first-split",
      "splits of 256 keys are weighted against the first one's LSE, so a far higher one overflows"));
  catalogue.add(cpu_listing<BatchFoldedIntoHeads>(
      "v-batch-folded-into-heads",
      "V's batch and head axes are folded into one, though V is a slice of heads"));
  catalogue.add(cpu_listing<MaskKeysAssumedAdjacent>("mask-keys-assumed-adjacent",
                                                     "the mask's last stride is taken to be 1"));
  catalogue.add(cpu_listing<AlignedPathIgnoresKvLens>(
      "aligned-path-ignores-kv-lens", "the path for lengths that are multiples of 64 ignores kv_lens"));
  catalogue.add(cpu_listing<TunedPathIgnoresSoftcap>(
      "tuned-path-ignores-softcap", "the path for causal FP16 at a head dim of 128 ignores the softcap"));
  catalogue.add(cpu_listing<InteriorTileUnmasked>(
      "interior-tile-unmasked", "a tile that starts one key before the window is taken to need no mask"));
  catalogue.add(cpu_listing<PackedRowsAsPositions>("packed-rows-as-positions",
                                                   "up to 8 queries of 4 or more grouped heads share a tile, "
                                                   "and a row's index is taken for its position"));
  catalogue.add(cpu_listing<BackwardOnly<WideRowsLoseTail>>(
      "wide-gradients-lose-tail", "above 128 channels, gradients are stored only in whole groups of 16"));
  catalogue.add(cpu_listing<LowBiasHides>("low-bias-hides", "a bias of -10,000 or less is taken for -inf"));
  catalogue.add(cpu_listing<ProductsSaturate>("products-saturate", "q.k is clamped to FP16's range"));
  catalogue.add(cpu_listing<DeltaNarrowed>("delta-narrowed", "Delta is stored in BF16, whatever the type"));
  catalogue.add(cpu_listing<GradientsClipped>("ds-clipped", "dS is clamped to 448, the range of FP8"));
  catalogue.add(cpu_listing<PlanKeepsWindowWidth>(
      "plan-keeps-window", "plans for windows are cached by shape, and keep the first call's left side"));
  catalogue.add(cpu_listing<KvLensCachedByAddress>(
      "kv-lens-cached-by-address", "kv_lens is copied only when its address or the batch size changes"));
  catalogue.add(cpu_listing<PaddedKeyGradientsUnwritten>(
      "padded-key-gradients-unwritten", "dK and dV are not written for blocks of 128 keys beyond kv_lens"));
  catalogue.add(cpu_listing<EmptyTileEndsTheRow>(
      "empty-tile-ends-the-row",
      "the first hidden tile after a visible one is taken for the end of the row"));
  catalogue.add(cache_listing<DraftTokensSeeEachOther>(
      "draft-tokens-see-each-other",
      "a sequence of up to 4 queries takes the decode path, which has no causal mask"));
}

}  // namespace attncheck::kernels
