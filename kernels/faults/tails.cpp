// The last, partial tile, the edges of tiles, and axes of size 1.
#include <algorithm>

#include "kernels/faults/faults.hpp"
#include "kernels/variants/row_by_row.hpp"

namespace attncheck::kernels {
namespace {

// The tile is filled up with zero keys and values, and only the mask could hide them.
struct PadKeysLeak : Flash {
  void attend_tile(const Query& query, const KvHead& head, KeyTile tile, std::vector<float>& scores,
                   Running& running) const override {
    Flash::attend_tile(query, head, tile, scores, running);
    for (int64_t n = tile.end; n < tile.first + key_tile() && n <= query.reach.highest; ++n) {
      raise_max(running, 0);
      running.sum += exponential(0 - running.max);
    }
  }
};

struct LastKeyDropped : Flash {
  bool sees(const Query& query, int64_t n) const override {
    return n < query.call.k.shape[2] - 1 && Flash::sees(query, n);
  }
};

struct LoneKeyTileDropped : Flash {
  std::vector<KeyTile> key_tiles(const Call& call) const override {
    std::vector<KeyTile> tiles = Flash::key_tiles(call);
    const int64_t last_key = call.k.shape[2] - 1;
    tiles.resize(static_cast<size_t>(std::max<int64_t>(1, ceil_div(last_key, key_tile()))));
    return tiles;
  }
};

// A tile is loaded in two halves, and the second only if more than one key is left for it.
struct HalfTileOffByOne : Flash {
  std::vector<KeyTile> key_tiles(const Call& call) const override {
    std::vector<KeyTile> tiles = Flash::key_tiles(call);
    KeyTile& last = tiles.back();
    const int64_t middle = last.first + key_tile() / 2;
    if (last.end - 1 <= middle) last.end = std::min(last.end, middle);
    return tiles;
  }
};

struct DiagonalTileSkipped : Flash {
  bool skips(const Query& query, KeyTile tile) const override {
    return Flash::skips(query, tile) ||
           (!present(query.call.kv_positions) && tile.first > 0 && tile.first >= query.reach.highest);
  }
};

struct WindowTileSkipped : Flash {
  bool skips(const Query& query, KeyTile tile) const override {
    return Flash::skips(query, tile) ||
           (!present(query.call.kv_positions) && tile.first + key_tile() - 1 <= query.reach.lowest);
  }
};

struct QueryTailMissingFromDk : Flash {
  void backward_queries(const Call& call, int64_t b, int64_t h, int64_t first, int64_t end,
                        const KvHead& head, KvHead& sums) const override {
    const bool tail = first > 0 && end - first < query_tile();
    if (!tail) return Flash::backward_queries(call, b, h, first, end, head, sums);
    Rows whole_tiles = sums.k;
    Flash::backward_queries(call, b, h, first, end, head, sums);
    sums.k = std::move(whole_tiles);
  }
};

struct OddChannelDropped : Flash {
  float dot(std::span<const float> a, std::span<const float> b) const override {
    return Flash::dot(a.first(a.size() / 2 * 2), b);
  }
};

struct DeltaOverQkChannels : Flash {
  QueryGradient start_gradient(const Query& query) const override {
    QueryGradient gradient = Flash::start_gradient(query);
    std::vector<float> out(std::min(gradient.d_out.size(), query.q.size()));
    load_row(query.call.out, query.b, query.h, query.i, out);
    gradient.delta = dot(out, gradient.d_out);
    return gradient;
  }
};

struct DecodeDropsCausal : Launcher {
  Call arguments(Call call) const override {
    if (call.q.shape[2] == 1) call.causal = 0;
    return call;
  }
};

// With one query, the heads of a group fill the rows of a tile, and the row is then taken for the position.
struct DecodePacksHeads : Flash {
  Query load_query(const Call& call, int64_t b, int64_t h, int64_t i) const override {
    Query query = Flash::load_query(call, b, h, i);
    if (call.q.shape[2] > 1 || present(call.q_positions)) return query;
    query.position += h % (call.q.shape[1] / call.k.shape[1]);
    query.reach = reach(query);
    return query;
  }
};

struct SplitRemainderDropped : SplitKv {
  static constexpr int64_t kFewestKeys = 512;

  int64_t split_length(int64_t keys) const override { return keys < kFewestKeys ? keys : keys / 4; }
  Partial attend_split(const Query& query, const KvHead& head, KeyTile split) const override {
    const bool launched = split.first < 4 * split_length(query.call.k.shape[2]);
    return SplitKv::attend_split(query, head, launched ? split : KeyTile{0, 0});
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

// As a dynamic slice does when it would run past the end.
struct LastTileOverlaps : Flash {
  std::vector<KeyTile> key_tiles(const Call& call) const override {
    std::vector<KeyTile> tiles = Flash::key_tiles(call);
    if (tiles.size() > 1) tiles.back().first = tiles.back().end - key_tile();
    return tiles;
  }
};

// The kernel for dK and dV starts a tile's loop over the queries at the tile's own index.
struct KeyLoopStartsTopLeft : Flash {
  void add_pair(const Query& query, const KvHead& head, const Pair& pair, QueryGradient& gradient,
                KvHead& sums) const override {
    const Call& call = query.call;
    const bool plainly_causal = call.causal != 0 && call.prefix == 0 && !present(call.kv_positions);
    if (!plainly_causal || query.i >= pair.n / key_tile() * key_tile())
      return Flash::add_pair(query, head, pair, gradient, sums);
    add_scaled(gradient.dq, score_gradient(query, gradient, pair), head.k[pair.n]);
  }
};

// The tiles that need no causal mask have a loop of their own, and the softcap was added only to the other.
struct UnmaskedLoopWithoutSoftcap : Flash {
  float score(const Query& query, int64_t n, float dot) const override {
    const Call& call = query.call;
    const int64_t first_position = query.position - query.i % query_tile();
    const bool is_plain = call.causal != 0 && !present(call.kv_positions);
    if (call.softcap == 0 || !is_plain || round_up(n + 1, key_tile()) > first_position)
      return Flash::score(query, n, dot);
    return scale(call) * dot + (present(call.bias) ? bias(query, n) : 0) -
           (present(call.alibi_slopes) ? alibi(query, n) : 0);
  }
};

struct ValuePointerStartsAtZero : Flash {
  void accumulate(const Query& query, const KvHead& head, KeyTile tile, std::span<const float> scores,
                  Running& running) const override {
    const Call& call = query.call;
    int64_t skipped = 0;
    if (call.window_left >= 0 && !present(call.kv_positions)) {
      const int64_t first_key = query.position - query.i % query_tile() - call.window_left;
      skipped = std::max<int64_t>(0, first_key) / key_tile() * key_tile();
    }
    Flash::accumulate(query, head, {tile.first - skipped, tile.end - skipped}, scores, running);
  }
};

// Loads stay in bounds by clamping the channel, where they should give zeros.
struct PaddedChannelsClamped : Flash {
  float dot(std::span<const float> a, std::span<const float> b) const override {
    const int64_t padding = round_up(std::ssize(a), 16) - std::ssize(a);
    return Flash::dot(a, b) + (padding > 0 ? static_cast<float>(padding) * a.back() * b.back() : 0);
  }
};

// Seen from a key, the window's sides trade places.
struct KeyLoopWindowNotMirrored : Flash {
  void differentiate_tile(const Query& query, const KvHead& head, KeyTile tile, QueryGradient& gradient,
                          KvHead& sums) const override {
    const Call& call = query.call;
    const int64_t first = query.position - query.i % query_tile(), last = first + query_tile() - 1;
    const bool is_before = call.window_left >= 0 && last < tile.first - call.window_left;
    const bool is_after = call.window_right >= 0 && first >= tile.end + call.window_right;
    is_visited = present(call.kv_positions) || !(is_before || is_after);
    Flash::differentiate_tile(query, head, tile, gradient, sums);
  }
  void add_pair(const Query& query, const KvHead& head, const Pair& pair, QueryGradient& gradient,
                KvHead& sums) const override {
    if (is_visited) return Flash::add_pair(query, head, pair, gradient, sums);
    add_scaled(gradient.dq, score_gradient(query, gradient, pair), head.k[pair.n]);
  }
  mutable bool is_visited = true;
};

// The loads stop at a head's last token.
struct ChannelPaddingReadsNextToken : Flash {
  void load_unmasked(const attncheck_tensor& tensor, int64_t b, int64_t h, int64_t i,
                     std::span<float> row) const {
    for (; !row.empty() && i < tensor.shape[2]; ++i) {
      const size_t count = std::min(row.size(), static_cast<size_t>(tensor.shape[3]));
      load_row(tensor, b, h, i, row.first(count));
      row = row.subspan(count);
    }
  }
  Query load_query(const Call& call, int64_t b, int64_t h, int64_t i) const override {
    Query query = place_query(call, b, h, i);
    query.q.resize(static_cast<size_t>(round_up(call.q.shape[3], 16)));
    load_unmasked(call.q, b, h, i, query.q);
    return query;
  }
  KvHead load_kv_head(const Call& call, int64_t b, int64_t kv_head) const override {
    KvHead head = Flash::load_kv_head(call, b, kv_head);
    head.k = Rows(call.k.shape[2], round_up(call.k.shape[3], 16));
    for (int64_t n = 0; n < call.k.shape[2]; ++n) load_unmasked(call.k, b, kv_head, n, head.k[n]);
    return head;
  }
};

// The bound is left over from self-attention.
struct ValueLoadsBoundedByQueries : Flash {
  KvHead load_kv_head(const Call& call, int64_t b, int64_t kv_head) const override {
    KvHead head = Flash::load_kv_head(call, b, kv_head);
    if (present(call.kv_positions)) return head;
    for (int64_t n = call.q.shape[2]; n < call.k.shape[2]; ++n) std::ranges::fill(head.v[n], 0.0F);
    return head;
  }
};

}  // namespace

void add_tail_faults(Catalogue& catalogue) {
  catalogue.add(
      cpu_listing<PadKeysLeak>("pad-keys-leak", "the zero keys that fill the last tile join the softmax"));
  catalogue.add(cpu_listing<LastKeyDropped>("last-key-dropped",
                                            "the bounds check is off by one, so no query sees the last key"));
  catalogue.add(cpu_listing<LoneKeyTileDropped>(
      "lone-key-tile-dropped",
      "tiles are counted from the last key's index, so a last tile of one key is dropped"));
  catalogue.add(cpu_listing<BackwardOnly<HalfTileOffByOne>>(
      "backward-half-tile", "the backward pass drops the last key when kv_len is 33 modulo 64"));
  catalogue.add(cpu_listing<DiagonalTileSkipped>(
      "diagonal-tile-skipped", "a tile is skipped when its first key is the last that the query sees"));
  catalogue.add(cpu_listing<BackwardOnly<WindowTileSkipped>>(
      "backward-window-tile-skipped", "the backward pass skips a tile whose last key is the window's first"));
  catalogue.add(cpu_listing<QueryTailMissingFromDk>(
      "query-tail-missing-from-dk", "the queries after the last whole tile add nothing to dK"));
  catalogue.add(cpu_listing<OddChannelDropped>(
      "odd-channel-dropped", "channels are multiplied in pairs, so an odd head dim loses its last"));
  catalogue.add(cpu_listing<DeltaOverQkChannels>(
      "delta-over-qk-channels", "Delta sums D channels, which is too few when Dv is larger"));
  catalogue.add(cpu_listing<DecodeDropsCausal>(
      "decode-drops-causal",
      "a single query skips the causal mask, which is right only for bottom-right alignment"));
  catalogue.add(cpu_listing<DecodePacksHeads>(
      "decode-packs-heads",
      "a single query's GQA group is packed into rows, and each head is masked as a later query"));
  catalogue.add(cpu_listing<SplitRemainderDropped>(
      "split-remainder-dropped", "from 512 keys on, four equal splits leave out the remainder"));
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
  catalogue.add(cpu_listing<ForwardOnly<LastTileOverlaps>>(
      "last-tile-overlaps",
      "the forward pass moves a partial last tile back to hold 64 keys, so the keys that it shares with the "
      "tile before count twice"));
  catalogue.add(cpu_listing<KeyLoopStartsTopLeft>(
      "dk-loop-starts-top-left",
      "causal dK and dV leave out the queries whose index is below the start of the key's tile of 64, which "
      "is wrong under bottom-right alignment; dQ is right"));
  catalogue.add(cpu_listing<ForwardOnly<UnmaskedLoopWithoutSoftcap>>(
      "unmasked-loop-without-softcap",
      "the causal forward pass leaves the softcap out in the tiles of 64 keys that lie wholly before a block "
      "of 32 queries"));
  catalogue.add(cpu_listing<ForwardOnly<ValuePointerStartsAtZero>>(
      "v-pointer-starts-at-zero",
      "when a left window skips tiles of 64 keys, the forward pass advances K's pointer but not V's, so "
      "weights meet the values of earlier keys"));
  catalogue.add(cpu_listing<ForwardOnly<PaddedChannelsClamped>>(
      "padded-channels-clamped",
      "the forward pass pads the head dim to a multiple of 16 with the last channel and not with zeros, so "
      "q.k counts that channel several times"));
  catalogue.add(cpu_listing<KeyLoopWindowNotMirrored>(
      "dk-loop-window-not-mirrored",
      "on one device, dK and dV of a tile of 64 keys visit the blocks of 32 queries from left before it to "
      "right after it, and not from right before to left after, so a window with unequal sides loses "
      "queries; dQ is right"));
  catalogue.add(cpu_listing<ForwardOnly<ChannelPaddingReadsNextToken>>(
      "channel-padding-reads-next-token",
      "the forward pass pads the head dim to a multiple of 16 without masking its loads, so q.k also "
      "includes the first channels of the next query and the next key"));
  catalogue.add(cpu_listing<ForwardOnly<ValueLoadsBoundedByQueries>>(
      "v-loads-bounded-by-q-len",
      "on one device, the forward pass masks its loads of V by q_len, so with more keys than queries the "
      "later values are zeros; LSE is right"));
}

}  // namespace attncheck::kernels
