#include <ranges>

#include "fuzz/probe/pair_traits.hpp"

namespace attncheck {
namespace {

Index tile_count(const ShardPlan& plan, Index size) {
  return size == kByShard ? plan.mesh() : ceil_div(plan.length(), size);
}

Index keys_in_tile(const Pair& x, Index tile) { return tile == kByPage ? x.page_size() : tile; }

// The first or the last token of the tile that holds one.
Index tile_end(const ShardPlan& plan, Index size, Index token, Index length, bool last) {
  if (size != kByShard) return last ? std::min(length, (token / size + 1) * size) - 1 : token / size * size;
  const Index rank = plan.locate(token).rank;
  return plan.positions(rank)[last ? plan.valid_length(rank) - 1 : 0];
}

class TileTraits {
 public:
  explicit TileTraits(const Pair& first) : is_hidden_(!first.is_seen_by(first.i)) {
    const Case& c = first.layers->c;
    add_other_queries();
    if (c.mesh > 1) {
      add_tiling(kByShard, kByShard);
      add_tiling(1, kByShard);
    }
    for (const Index block : {Index{1}, kWholeAxis}) {
      if (c.is_paged()) add_tiling(block, kByPage);
    }
    for (const Index block : {Index{1}, Index{32}, Index{64}, Index{128}, Index{16}, kWholeAxis}) {
      for (Index tile = 256; tile >= 8; tile /= 2) add_tiling(block, tile);
    }
  }

  std::vector<Trait> list;

 private:
  void add_other_queries() {
    const auto add = [&](Statement which, const std::function<Index(Index)>& query) {
      list.push_back({{"as-for-query"_id, std::move(which)}, [=, hidden = is_hidden_](const Pair& x) {
                        return x.is_seen_by(query(x.i)) == hidden;
                      }});
    };
    add({"of-sequence"_id, "last"}, [](Index) { return kWholeAxis; });
    add({"of-sequence"_id, "first"}, [](Index) { return 0; });
    for (Index block = 128; block >= 4; block /= 2) {
      add({"of-tile"_id, "first", block}, [=](Index i) { return i / block * block; });
      add({"of-tile"_id, "last", block}, [=](Index i) { return (i / block + 1) * block - 1; });
    }
    for (Index block = 2; block <= 128; block *= 2) {
      list.push_back({{"as-for-query"_id, Statement("another-of-tile"_id, block)},
                      [=, hidden = is_hidden_](const Pair& x) {
                        return std::ranges::any_of(
                            std::views::iota(x.i / block * block, (x.i / block + 1) * block),
                            [&](Index i) { return x.is_seen_by(i) == hidden; });
                      }});
    }
  }

  void add_tiling(Index block, Index tile) {
    const Statement keys = tile == kByShard  ? "own-shard"_id
                           : tile == kByPage ? "own-page"_id
                                             : Statement("own-tile"_id, tile);
    const Statement queries = block == 1            ? Statement("value"_id, "i")
                              : block == kByShard   ? "queries-of-rank"_id
                              : block == kWholeAxis ? "queries-of-sequence"_id
                                                    : Statement("queries-of-block"_id, block);
    const auto view = [=](const Pair& x) -> const TileView& {
      const PairLayers& layers = *x.layers;
      const Index size = keys_in_tile(x, tile);
      const Shape shape{x.p().q.batch(), x.p().q.heads(), tile_count(layers.queries, block),
                        tile_count(layers.keys, size)};
      return layers.tiles(
          block, size)[((x.b * shape[1] + x.h) * shape[2] + layers.query_block(x.i, block)) * shape[3] +
                       layers.key_tile(x.j, size)];
    };
    const auto add = [&](StatementId id, const Statement& whose,
                         const std::function<bool(const Pair&)>& holds) {
      list.push_back({{id, keys, whose}, holds});
    };
    add("partly-visible"_id, queries, [=](const Pair& x) { return view(x).some && !view(x).all; });
    add("wholly-visible"_id, queries, [=](const Pair& x) { return view(x).all; });
    add("wholly-hidden"_id, queries, [=](const Pair& x) { return !view(x).some; });
    for (const bool last : {false, true}) {
      const char* const end = last ? "last" : "first";
      const Statement which{"end-of-queries"_id, end, queries};
      list.push_back(
          {{"end-tile-seen"_id, keys, end, queries}, [=](const Pair& x) { return view(x).is_end[last]; }});
      list.push_back({{"not-end-tile-seen"_id, keys, end, queries},
                      [=](const Pair& x) { return view(x).some && !view(x).is_end[last]; }});
      if (block > 1 || block == kByShard) {
        add("wholly-hidden"_id, which, [=](const Pair& x) { return !view(x).end_sees_some[last]; });
        add("wholly-visible"_id, which, [=](const Pair& x) { return view(x).end_sees_all[last]; });
        add("not-wholly-hidden"_id, which, [=](const Pair& x) { return view(x).end_sees_some[last]; });
        add("not-wholly-visible"_id, which, [=](const Pair& x) { return !view(x).end_sees_all[last]; });
      }
      const auto key = [=](const Pair& x) {
        return tile_end(x.layers->keys, keys_in_tile(x, tile), x.j, x.p().k.rows(), last);
      };
      if (block == 1) {
        list.push_back({{is_hidden_ ? "tile-end-visible"_id : "tile-end-hidden"_id, end, keys},
                        [=, hidden = is_hidden_](const Pair& x) {
                          return (x.layers->asked(x.b, x.h, x.i, key(x)) != 0) == hidden;
                        }});
      }
      if (block != 1 || !last) add_orders(block, tile, last, keys, block == 1 ? queries : which);
    }
    if (block > 1 && block < kWholeAxis && tile > 0 && tile != block)
      add("tile-number-above"_id, queries, [=](const Pair& x) { return x.j / tile > x.i / block; });
    if (block != 1) add("corners-visible"_id, queries, [=](const Pair& x) { return view(x).corners; });
  }

  // How a tile's ends lie to one query of the block.
  void add_orders(Index block, Index tile, bool of_last, const Statement& keys, const Statement& query) {
    for (const bool by_position : {true, false}) {
      const Statement place{by_position ? "position-of"_id : "index-of"_id, query};
      for (const bool ends : {false, true}) {
        const auto lead = [=](const Pair& x) {
          const Index i = tile_end(x.layers->queries, block, x.i, x.p().q_len(x.b), of_last);
          return tile_end(x.layers->keys, keys_in_tile(x, tile), x.j, x.p().k.rows(), ends) -
                 (by_position ? query_position(x.p(), x.b, i) : i);
        };
        const char* const verb = ends ? "ends" : "starts";
        list.push_back(
            {{"tile-lies"_id, keys, verb, "after", place}, [=](const Pair& x) { return lead(x) > 0; }});
        list.push_back(
            {{"tile-lies"_id, keys, verb, "before", place}, [=](const Pair& x) { return lead(x) < 0; }});
        list.push_back({{"tile-lies"_id, keys, verb, "at or after", place},
                        [=](const Pair& x) { return lead(x) >= 0; }});
        list.push_back({{"tile-lies"_id, keys, verb, "at or before", place},
                        [=](const Pair& x) { return lead(x) <= 0; }});
      }
    }
  }

  bool is_hidden_;
};

}  // namespace

const std::vector<TileView>& PairLayers::tiles(Index block, Index tile) const {
  const auto [entry, is_new] = tiles_.try_emplace({block, tile});
  std::vector<TileView>& views = entry->second;
  if (!is_new) return views;
  const Index blocks = tile_count(queries, block), count = tile_count(keys, tile);
  views.resize(static_cast<size_t>(asked.batch() * asked.heads() * blocks * count));
  std::vector<std::pair<Index, bool>> places;  // each key's tile, and whether it ends that
  places.reserve(static_cast<size_t>(asked.columns()));
  for (Index j = 0; j < asked.columns(); ++j) {
    places.emplace_back(key_tile(j, tile), j == tile_end(keys, tile, j, asked.columns(), false) ||
                                               j == tile_end(keys, tile, j, asked.columns(), true));
  }
  for_each_row(asked.shape(), [&](Index b, Index h, Index i) {
    if (i >= p.q_len(b)) return;
    TileView* const row = &views[((b * asked.heads() + h) * blocks + query_block(i, block)) * count];
    const std::array is_end{i == tile_end(queries, block, i, p.q_len(b), false),
                            i == tile_end(queries, block, i, p.q_len(b), true)};
    const uint8_t* const seen = asked.row(b, h, i);
    for (Index j = 0; j < asked.columns(); ++j) {
      TileView& view = row[places[j].first];
      (seen[j] != 0 ? view.some : view.all) = seen[j] != 0;
      for (const size_t end : {0, 1}) {
        if (is_end[end]) (seen[j] != 0 ? view.end_sees_some : view.end_sees_all)[end] = seen[j] != 0;
        if (is_end[end] && places[j].second && seen[j] == 0) view.corners = false;
      }
    }
  });
  for (auto first = views.begin(); first != views.end(); first += count) {
    const std::span row(first, first + count);
    if (std::ranges::none_of(row, &TileView::some)) continue;
    std::ranges::find_if(row, &TileView::some)->is_end[0] = true;
    std::ranges::find_if(row.rbegin(), row.rend(), &TileView::some)->is_end[1] = true;
  }
  return views;
}

std::vector<Trait> tile_traits(const Pair& differing) { return TileTraits(differing).list; }

}  // namespace attncheck
