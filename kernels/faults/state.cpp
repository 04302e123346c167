// Races, and state that outlives a call. Each depends only on the calls made so far, so a run can be
// repeated.
#include <algorithm>
#include <array>
#include <map>
#include <tuple>

#include "kernels/faults/faults.hpp"
#include "kernels/variants/row_by_row.hpp"

namespace attncheck::kernels {
namespace {

using Shapes = std::array<int64_t, 7>;

Shapes shapes_of(const Call& call) {
  const int64_t* q = call.q.shape;
  return {q[0], q[1], q[2], q[3], call.k.shape[1], call.k.shape[2], call.v.shape[3]};
}

// A plan is built at the first call with each shape, and holds an option that is not part of its key.
template <class Option, Option Call::*kOption>
struct PlanKeeps : Launcher {
  Call arguments(Call call) const override {
    call.*kOption = plans.try_emplace(shapes_of(call), call.*kOption).first->second;
    return call;
  }
  mutable std::map<Shapes, Option> plans;
};

struct KvCachedByAddress : Flash {
  KvHead load_kv_head(const Call& call, int64_t b, int64_t kv_head) const override {
    const Key key{call.k.data, call.v.data, call.k.dtype, shapes_of(call)};
    if (key != cached_for) heads.clear();
    cached_for = key;
    const auto [entry, is_new] = heads.try_emplace({b, kv_head});
    if (is_new) entry->second = Flash::load_kv_head(call, b, kv_head);
    return entry->second;
  }

  using Key = std::tuple<void*, void*, uint32_t, Shapes>;
  mutable Key cached_for;
  mutable std::map<std::pair<int64_t, int64_t>, KvHead> heads;
};

struct SlopesCachedByHeadCount : Launcher {
  Call arguments(Call call) const override {
    if (!present(call.alibi_slopes)) return call;
    const auto* given = static_cast<const float*>(call.alibi_slopes.data);
    const int64_t heads = call.q.shape[1];
    call.alibi_slopes.data = slopes.try_emplace(heads, given, given + heads).first->second.data();
    return call;
  }
  mutable std::map<int64_t, std::vector<float>> slopes;
};

struct TilesCachedByCount : Flash {
  std::vector<KeyTile> key_tiles(const Call& call) const override {
    const int64_t keys = call.k.shape[2];
    if (std::ssize(tiles) != ceil_div(keys, key_tile())) tiles = Flash::key_tiles(call);
    std::vector<KeyTile> in_bounds = tiles;
    in_bounds.back().end = std::min(in_bounds.back().end, keys);
    return in_bounds;
  }
  mutable std::vector<KeyTile> tiles;
};

// The float32 sums for dV are cleared when they are allocated, and kept for the next call of that shape.
struct DvSumsKept : Flash {
  void backward(const Call& call, attncheck_context& context) const override {
    if (shapes_of(call) != allocated_for || call.ranks > 1) kept.clear();
    allocated_for = shapes_of(call);
    Flash::backward(call, context);
  }
  void store_key_gradients(const Call& call, int64_t b, int64_t kv_head, const KvHead& sums) const override {
    Rows& dv = kept.try_emplace({b, kv_head}, call.v.shape[2], call.v.shape[3]).first->second;
    for (int64_t n = 0; n < call.v.shape[2]; ++n) add_scaled(dv[n], 1, sums.v[n]);
    Flash::store_key_gradients(call, b, kv_head, {sums.k, dv});
  }

  mutable Shapes allocated_for{};
  mutable std::map<std::pair<int64_t, int64_t>, Rows> kept;
};

struct LseKeptInKernel : Flash {
  void forward(const Call& call, attncheck_context& context) const override {
    Flash::forward(call, context);
    if (!present(call.lse)) return;
    const auto* lse = static_cast<const float*>(call.lse.data);
    latest.assign(lse, lse + element_count(call.lse));
  }
  void backward(const Call& call, attncheck_context& context) const override {
    Call own = call;
    if (std::ssize(latest) == element_count(call.lse)) own.lse.data = latest.data();
    Flash::backward(own, context);
  }
  mutable std::vector<float> latest;
};

// Stands for atomic additions, whose order differs from launch to launch.
struct UnorderedSums : Flash {
  void backward(const Call& call, attncheck_context& context) const override {
    ++launches;
    Flash::backward(call, context);
  }
  std::vector<KeyTile> key_tiles(const Call& call) const override {
    std::vector<KeyTile> tiles = Flash::key_tiles(call);
    std::ranges::rotate(tiles, tiles.begin() + launches % std::ssize(tiles));
    return tiles;
  }
  mutable int64_t launches = 0;
};

// Stands for a missing barrier: the load of the tile after next has begun when the slowest query reads V.
struct BufferReusedEarly : Flash {
  void accumulate(const Query& query, const KvHead& head, KeyTile tile, std::span<const float> scores,
                  Running& running) const override {
    const int64_t incoming = tile.first + 2 * key_tile();
    const bool overtaken = query.i % query_tile() == query_tile() - 1 && incoming < query.call.k.shape[2];
    const int64_t first_row = overtaken ? incoming : tile.first;
    Flash::accumulate(query, head, {first_row, first_row + 1}, scores.first(1), running);
    Flash::accumulate(query, head, {tile.first + 1, tile.end}, scores.subspan(1), running);
  }
};

// A flag marks a finished split with the launch's number. When that wraps to 0, cleared flags look finished.
struct LaunchCounterWraps : SplitKv {
  void forward(const Call& call, attncheck_context& context) const override {
    ++launch;
    SplitKv::forward(call, context);
  }
  Partial attend_split(const Query& query, const KvHead& head, KeyTile split) const override {
    const bool awaited = launch != 0 || split.first == 0;
    return SplitKv::attend_split(query, head, awaited ? split : KeyTile{0, 0});
  }
  mutable uint8_t launch = 0;
};

}  // namespace

void add_state_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<PlanKeeps<float, &Call::scale>>(
      "plan-keeps-scale", "plans are cached by shape, and keep the first call's scale"));
  catalogue.add(cpu_listing<PlanKeeps<int32_t, &Call::causal>>(
      "plan-keeps-causal", "plans are cached by shape, and keep the first call's causal flag"));
  catalogue.add(cpu_listing<KvCachedByAddress>(
      "kv-cached-by-address",
      "converted K and V are cached by address and shape, so new values in the same buffers are missed"));
  catalogue.add(cpu_listing<SlopesCachedByHeadCount>("slopes-cached-by-head-count",
                                                     "the ALiBi slopes are cached by the number of heads"));
  catalogue.add(cpu_listing<TilesCachedByCount>(
      "tiles-cached-by-count",
      "the tile list is rebuilt only when its length changes, so a longer last tile loses keys"));
  catalogue.add(cpu_listing<DvSumsKept>(
      "dv-sums-kept",
      "the sums for dV are cleared only when the shape changes, so a second call adds to the first"));
  catalogue.add(cpu_listing<LseKeptInKernel>(
      "lse-kept-in-kernel",
      "the backward pass uses the latest forward call's LSE, which on a mesh is another rank's"));
  catalogue.add(cpu_listing<BackwardOnly<UnorderedSums>>(
      "unordered-dq-sums",
      "dQ's sums change their order from call to call, though the kernel declares itself deterministic"));
  catalogue.add(cpu_listing<BufferReusedEarly>(
      "buffer-reused-early",
      "the last query of a tile reads one row of V after the tile after next has overwritten it"));
  catalogue.add(cpu_listing<LaunchCounterWraps>(
      "launch-counter-wraps",
      "an 8-bit launch counter wraps, so every 256th call merges only the first split of the keys"));
}

}  // namespace attncheck::kernels
