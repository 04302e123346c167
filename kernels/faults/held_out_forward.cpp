// Held-out faults in the dense forward pass.
#include <algorithm>
#include <numbers>

#include "kernels/faults/held_out.hpp"

namespace attncheck::kernels {
namespace {

// For exp2, log2(e) is folded into the scale, which the bias never meets.
struct BiasMissesLog2e : Flash {
  float bias(const Query& query, int64_t n) const override {
    return std::numbers::ln2_v<float> * Flash::bias(query, n);
  }
};

// cap * tanh(s * log2(e) / cap), taken as a score in base 2.
struct SoftcapOnBase2Scores : Launcher {
  Call arguments(Call call) const override {
    call.softcap *= std::numbers::ln2_v<float>;
    return call;
  }
};

struct SinkSoftcapped : Flash {
  float sink(const Query& query) const override {
    const float cap = query.call.softcap;
    return cap > 0 ? cap * std::tanh(Flash::sink(query) / cap) : Flash::sink(query);
  }
};

// The steps that a block of queries takes together.
struct ByQueryBlock : Flash {
  Query first_of_block(const Query& query) const {
    return place_query(query.call, query.b, query.h, query.i / query_tile() * query_tile());
  }
  int64_t last_position_of_block(const Query& query) const {
    return query.position + std::min(query.call.q.shape[2], round_up(query.i + 1, query_tile())) - 1 -
           query.i;
  }
};

struct RightWindowTilesCut : ByQueryBlock {
  bool skips(const Query& query, KeyTile tile) const override {
    const bool is_local =
        query.call.window_right > 0 && query.call.causal == 0 && !present(query.call.kv_positions);
    return (is_local && tile.first > last_position_of_block(query)) || Flash::skips(query, tile);
  }
};

// One masked step is enough only while the diagonal is aligned with the tiles.
struct OneMaskedTile : ByQueryBlock {
  bool sees(const Query& query, int64_t n) const override {
    const Call& call = query.call;
    const bool plainly_causal = call.causal != 0 && !present(call.kv_positions) && !present(call.kv_lens);
    if (!plainly_causal || n / key_tile() >= last_position_of_block(query) / key_tile())
      return Flash::sees(query, n);
    return Flash::sees({call, query.b, query.h, query.i, query.position, {query.reach.lowest, INT32_MAX}}, n);
  }
};

struct MaskTileByFirstRow : ByQueryBlock {
  bool skips(const Query& query, KeyTile tile) const override {
    if (!present(query.call.mask) || present(query.call.block_map)) return Flash::skips(query, tile);
    const Query first = first_of_block(query);
    for (int64_t n = tile.first; n < tile.end; ++n) {
      if (mask_allows(first, n)) return Flash::skips(query, tile);
    }
    return true;
  }
};

// A wide head has two accumulators.
struct UpperChannelsNotRescaled : Flash {
  void raise_max(Running& running, float tile_max) const override {
    if (!(tile_max > running.max)) return;
    const float shrink = exponential(running.max - tile_max);
    running.max = tile_max;
    running.sum *= shrink;
    for (size_t c = 0; c < std::min<size_t>(running.out.size(), 128); ++c) running.out[c] *= shrink;
  }
};

// With nothing added to the scores, the maximum is kept of q.k, and the scale is applied inside exp.
struct LseMaximumUnscaled : Flash {
  void finish(const Query& query, Running& running) const override {
    const Call& call = query.call;
    if (call.softcap == 0 && !present(call.bias) && !present(call.alibi_slopes) && call.scale > 0)
      running.max /= call.scale;
    Flash::finish(query, running);
  }
};

// As a dynamic slice does when it would run past the end.
struct LastTileOverlaps : Flash {
  std::vector<KeyTile> key_tiles(const Call& call) const override {
    std::vector<KeyTile> tiles = Flash::key_tiles(call);
    if (tiles.size() > 1) tiles.back().first = tiles.back().end - key_tile();
    return tiles;
  }
};

// The heads of a group share a block, which loads one tile of the bias.
struct BiasOfGroupLeader : Flash {
  float bias(const Query& query, int64_t n) const override {
    const int64_t group = query.call.q.shape[1] / query.call.k.shape[1];
    return Flash::bias({query.call, query.b, query.h / group * group, query.i}, n);
  }
};

struct AlibiKeyWithinTile : Flash {
  float alibi(const Query& query, int64_t n) const override { return Flash::alibi(query, n % key_tile()); }
};

}  // namespace

void add_held_out_forward_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<BiasMissesLog2e>(
      "bias-misses-log2e",
      "the bias joins base-2 scores without log2(e), so it counts ln(2) times its value"));
  catalogue.add(cpu_listing<SoftcapOnBase2Scores>(
      "softcap-on-base-2-scores",
      "the softcap is applied to scores that carry log2(e), so the cap is ln(2) times its value"));
  catalogue.add(also_declaring(
      kSinkFeatures,
      cpu_listing<SinkSoftcapped>("sink-softcapped", "the sink goes through the softcap, as the scores do")));
  catalogue.add(cpu_listing<ForwardOnly<RightWindowTilesCut>>(
      "right-window-tiles-cut",
      "with a right window, the forward pass skips the tiles of 64 keys that start after the last of a block "
      "of 32 queries"));
  catalogue.add(cpu_listing<ForwardOnly<OneMaskedTile>>(
      "one-masked-tile",
      "the forward pass masks causally only the last tile of 64 keys of each block of 32 queries, so an "
      "unaligned diagonal shows future keys in the tile before"));
  catalogue.add(
      cpu_listing<ForwardOnly<MaskTileByFirstRow>>("mask-tile-by-first-row",
                                                   "the forward pass skips a tile of 64 keys for 32 queries "
                                                   "when the mask hides it from the first of them"));
  catalogue.add(cpu_listing<UpperChannelsNotRescaled>(
      "upper-channels-not-rescaled",
      "when the running maximum rises, O's channels from 128 on are not rescaled"));
  catalogue.add(cpu_listing<LseMaximumUnscaled>("lse-maximum-unscaled",
                                                "without softcap, bias or ALiBi, LSE adds the maximum of q.k "
                                                "without the scale; on one device O is right"));
  catalogue.add(cpu_listing<ForwardOnly<LastTileOverlaps>>(
      "last-tile-overlaps",
      "the forward pass moves a partial last tile back to hold 64 keys, so the keys that it shares with the "
      "tile before count twice"));
  catalogue.add(cpu_listing<BiasOfGroupLeader>(
      "bias-of-group-leader", "with GQA, every query head gets the bias of its group's first head"));
  catalogue.add(cpu_listing<AlibiKeyWithinTile>(
      "alibi-key-within-tile", "ALiBi takes a key's index within its tile of 64 for its position"));
}

}  // namespace attncheck::kernels
