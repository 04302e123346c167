// Paths that only a real model's sizes take. Each of these needs several sizes at once.
#include <algorithm>

#include "kernels/faults/faults.hpp"
#include "kernels/variants/row_by_row.hpp"

namespace attncheck::kernels {
namespace {

int64_t group_of(const Call& call) { return call.q.shape[1] / call.k.shape[1]; }

// The heads of a group share a block, whose rows count tokens times heads, but the grid counts tokens.
struct PackedGroupGridShort : Flash {
  void finish(const Query& query, Running& running) const override {
    const Call& call = query.call;
    const bool packed = call.causal != 0 && group_of(call) >= 4 && call.q.shape[3] == 128;
    if (!packed || query.i < 512) Flash::finish(query, running);
  }
};

// Large groups are loaded 16 heads at a time, and the count of loads is rounded down.
struct GroupTailNotLoaded : Flash {
  Query load_query(const Call& call, int64_t b, int64_t h, int64_t i) const override {
    const int64_t group = group_of(call);
    const bool batched = group > 16 && call.q.shape[3] >= 64 && call.k.shape[2] > 128;
    Query query = Flash::load_query(call, b, h, i);
    if (batched && h % group >= group / 16 * 16) load_row(call.q, b, h - 16, i, query.q);
    return query;
  }
};

// A context that fills its table of 64 tiles exactly has the count 0 in a 6-bit field, which means 1.
struct FullContextWraps : Flash {
  std::vector<KeyTile> key_tiles(const Call& call) const override {
    std::vector<KeyTile> tiles = Flash::key_tiles(call);
    if (call.k.shape[2] == 64 * key_tile() && call.q.shape[3] >= 64 && group_of(call) > 1) tiles.resize(1);
    return tiles;
  }
};

// Decoding splits more than 1,024 keys, and has the flags that mark a split as done for 8 batch rows.
struct SplitFlagsForEightRows : SplitKv {
  Partial attend_split(const Query& query, const KvHead& head, KeyTile split) const override {
    const Call& call = query.call;
    const bool lost = call.q.shape[2] <= 8 && call.k.shape[2] > 1024 && query.b >= 8 && split.first > 0;
    return SplitKv::attend_split(query, head, lost ? KeyTile{0, 0} : split);
  }
};

// A table of corrections covers the tiles of 2,048 keys, and the next one reads a stray 0.05 behind it.
struct FarTileWeightsHigh : Flash {
  float score(const Query& query, int64_t n, float dot) const override {
    const bool stray = n / key_tile() == 32 && query.call.q.shape[3] >= 64;
    return Flash::score(query, n, dot) + (stray ? 0.05F : 0.0F);
  }
};

// The path for a chunk against a long cache takes the chunk's start to be a whole number of tiles.
struct ChunkOffsetRounded : Flash {
  int64_t query_position(const Call& call, int64_t i) const override {
    const bool chunked =
        call.q.shape[2] >= 64 && call.q_offset >= 1024 && group_of(call) >= 4 && call.q.shape[3] >= 64;
    return Flash::query_position(call, i) - (chunked ? call.q_offset % key_tile() : 0);
  }
};

// Long sequences are split over the heads of a group, and the last head's share of dK is not added.
struct LongGroupLosesDk : Flash {
  void backward_head(const Call& call, int64_t b, int64_t h, const KvHead& head,
                     KvHead& sums) const override {
    const int64_t group = group_of(call);
    const bool split =
        group >= 4 && std::min(call.q.shape[2], call.k.shape[2]) > 256 && call.q.shape[3] >= 64;
    if (!split || h % group != group - 1) return Flash::backward_head(call, b, h, head, sums);
    Rows before = sums.k;
    Flash::backward_head(call, b, h, head, sums);
    sums.k = std::move(before);
  }
};

}  // namespace

void add_model_size_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<PackedGroupGridShort>(
      "packed-group-grid-short",
      "causal, with 4 heads to a KV head at head dim 128, rows from 512 on are not written"));
  catalogue.add(cpu_listing<GroupTailNotLoaded>(
      "group-tail-not-loaded",
      "in a group of 24 or 71, the heads past the last whole 16 keep an earlier head's query"));
  catalogue.add(cpu_listing<FullContextWraps>(
      "full-context-wraps", "with grouped heads and exactly 4,096 keys, only the first tile is visited"));
  catalogue.add(cpu_listing<SplitFlagsForEightRows>(
      "split-flags-for-eight-rows",
      "decoding over 1,024 keys, batch rows from 8 on get only their first split"));
  catalogue.add(cpu_listing<FarTileWeightsHigh>("far-tile-weights-high",
                                                "the weights of keys 2,048 to 2,111 are 5% high"));
  catalogue.add(cpu_listing<ChunkOffsetRounded>(
      "chunk-offset-rounded", "a chunk of queries after 1,024 cached keys starts at a whole tile"));
  catalogue.add(cpu_listing<LongGroupLosesDk>(
      "long-group-loses-dk", "past 256 tokens, the last head of a group of 4 or more is missing from dK"));
}

}  // namespace attncheck::kernels
