#include "fuzz/probe/pair_traits.hpp"

#include <ranges>

#include "fuzz/storage/stored.hpp"

namespace attncheck {
namespace {

class Traits {
 public:
  Traits(std::span<const Pair> differing, StatementId verb)
      : first_(differing.front()), extra_(!first_.is_seen_by(first_.i)), verb_(verb) {
    add_edges();
    if (extra_) add_hiders();
    if (first_.layers->c.is_paged()) add_pages();
    add_limits(differing);
    add_tiles(differing);
    if (!first_.p().kv_segments.empty()) add_segments();
    if (first_.p().mesh > 1) add_ranks();
    add_sequences();
  }

  std::vector<Trait> list;

 private:
  void add(Statement what, std::function<bool(const Pair&)> holds, Statement by_itself = {}) {
    list.push_back({std::move(what), std::move(holds), std::move(by_itself)});
  }

  void add_telling(Statement what, std::function<bool(const Pair&)> holds) {
    list.push_back({std::move(what), std::move(holds), {}, true});
  }

  void add_edges() {
    const AttentionProblem& p = first_.p();
    const Index step = extra_ ? 1 : 0;
    const StatementId verb = verb_;
    const auto add_window = [&](const char* side, Index sign, std::optional<Index> AttentionProblem::*reach) {
      if (!(p.*reach)) return;
      add({extra_ ? "just-outside-window"_id : "window-end"_id, side},
          [=](const Pair& x) { return x.offset() == sign * ((x.p().*reach).value_or(0) + step); },
          {extra_ ? "window-too-wide"_id : "window-too-narrow"_id, side});
    };
    add_window("left", -1, &AttentionProblem::window_left);
    add_window("right", 1, &AttentionProblem::window_right);
    const StatementId edge = extra_ ? "key-is"_id : "key-is-before"_id;
    if (p.prefix > 0) {
      add({edge, "prefix"}, [=](const Pair& x) { return x.j == x.p().prefix - 1 + step; },
          {"off-by-one"_id, "prefix"});
    }
    if (!p.kv_lens.empty()) {
      add({edge, "kv_lens[b]"}, [=](const Pair& x) { return x.j == x.length() - 1 + step; },
          {"off-by-one"_id, "kv_lens"});
    }
    add("key-is-last"_id, [](const Pair& x) { return x.j == x.p().k.rows() - 1; }, {"last-key"_id, verb});
    add({"key-is"_id, 0}, [](const Pair& x) { return x.j == 0; }, {"first-key"_id, verb});
    const Index offset = first_.offset();
    const Statement key{offset == 0  ? "diagonal"_id
                        : offset > 0 ? "above-diagonal"_id
                                     : "below-diagonal"_id,
                        std::abs(offset)};
    add({"key-is"_id, key}, [=](const Pair& x) { return x.offset() == offset; },
        {"relative-key"_id, verb, key});
    add({"above"_id, "j - i", 0}, [](const Pair& x) { return x.offset() > 0; });
    add({"above"_id, "i - j", 0}, [](const Pair& x) { return x.offset() < 0; });
    add("query-is-last"_id, [](const Pair& x) { return x.i == x.p().q.rows() - 1; });
    if (p.prefix > 0) add_telling("in-prefix"_id, [](const Pair& x) { return x.j < x.p().prefix; });
    if (p.group() > 1)
      add("within-place-in-group"_id,
          [](const Pair& x) { return x.offset() > 0 && x.offset() <= x.h % x.p().group(); });
  }

  void add_hiders() {
    for (const Feature* feature : features()) {
      add_telling({"hidden-only-by"_id, feature->name}, [=](const Pair& x) {
        const auto without = x.layers->visible_without.find(feature);
        return without != x.layers->visible_without.end() && without->second(x.b, x.h, x.i, x.j) != 0;
      });
    }
    add_telling("in-empty-row"_id, [](const Pair& x) {
      const uint8_t* row = x.layers->asked.row(x.b, x.h, x.i);
      return std::count(row, row + x.layers->asked.columns(), 0) == x.layers->asked.columns();
    });
  }

  // A least index that is no round number is only the luck of these cases.
  void add_limits(std::span<const Pair> differing) {
    const std::initializer_list<std::pair<const char*, Index (*)(const Pair&)>> indices{
        {"j", [](const Pair& x) { return x.j; }},
        {"i", [](const Pair& x) { return x.i; }},
        {"j - i", [](const Pair& x) { return x.offset(); }},
        {"i - j", [](const Pair& x) { return -x.offset(); }},
        {"place-in-group", [](const Pair& x) { return x.h % x.p().group(); }},
        {"head-index", [](const Pair& x) { return x.h; }},
        {"batch-index", [](const Pair& x) { return x.b; }}};
    for (const auto& [name, index] : indices) {
      const Index least = index(*std::ranges::min_element(differing, {}, index));
      if (least > 0 && least % (std::string_view(name).ends_with("index") ? 8 : 16) == 0)
        add_telling({"at-least"_id, name, least},
                    [least, of = index](const Pair& x) { return of(x) >= least; });
    }
  }

  void add_tiles(std::span<const Pair> differing) {
    for (Index tile = 256; tile >= 2; tile /= 2) {
      add({"remainder-is"_id, "j", tile, 0}, [=](const Pair& x) { return x.j % tile == 0; });
      add({"remainder-is"_id, "j", tile, tile - 1}, [=](const Pair& x) { return x.j % tile == tile - 1; });
      add({"remainder-is"_id, "i", tile, tile - 1}, [=](const Pair& x) { return x.i % tile == tile - 1; });
    }
    for (Index tile = 2; tile <= 256; tile *= 2) {
      // Within the first tile these would hold for any pair.
      if (std::ranges::max(differing, {}, &Pair::j).j >= tile) {
        add({"in-key-tail"_id, tile}, [=](const Pair& x) { return x.j >= x.p().k.rows() / tile * tile; });
      }
      if (std::ranges::max(differing, {}, &Pair::i).i >= tile) {
        add({"in-query-tail"_id, tile}, [=](const Pair& x) { return x.i >= x.p().q.rows() / tile * tile; });
      }
    }
    for (Index tile = 256; tile >= 16 && !extra_; tile /= 2) {
      for (const bool after_a_seen_one : {false, true}) {
        add({after_a_seen_one ? "after-gap-of-tile"_id : "after-hidden-tile"_id, tile}, [=](const Pair& x) {
          const uint8_t* row = x.layers->asked.row(x.b, x.h, x.i);
          const Index start = after_a_seen_one ? x.layers->ends(x.b, x.h, x.i, 0) / tile * tile : 0;
          for (Index first = start; first + tile <= x.j; first += tile) {
            if (std::count(row + first, row + first + tile, 0) == tile) return true;
          }
          return false;
        });
      }
    }
    for (Index tile = 256; tile >= 16; tile /= 2) {
      add({"less-than"_id, "j", tile}, [=](const Pair& x) { return x.j < tile; });
      add({"less-than"_id, "i", tile}, [=](const Pair& x) { return x.i < tile; });
      add({"not-in-key-tail"_id, tile}, [=](const Pair& x) { return x.j < x.length() / tile * tile; });
      const auto in_last_block = [=](const Pair& x) { return x.i / tile == (x.p().q_len(x.b) - 1) / tile; };
      add({"in-last-block"_id, tile}, in_last_block);
      add({"not-in-last-block"_id, tile}, std::not_fn(in_last_block));
      add({"in-second-half"_id, "j", tile}, [=](const Pair& x) { return x.j % tile >= tile / 2; });
      add({"in-second-half"_id, "i", tile}, [=](const Pair& x) { return x.i % tile >= tile / 2; });
    }
    add({"above"_id, "j", 0}, [](const Pair& x) { return x.j > 0; });
  }

  void add_pages() {
    const auto on_last_page = [](const Pair& x) {
      return x.j / x.page_size() == (x.length() - 1) / x.page_size();
    };
    add("on-last-page"_id, on_last_page);
    add("on-full-last-page"_id,
        [=](const Pair& x) { return on_last_page(x) && x.length() % x.page_size() == 0; });
    add("on-partial-last-page"_id,
        [=](const Pair& x) { return on_last_page(x) && x.length() % x.page_size() != 0; });
    add("on-shared-page"_id, [](const Pair& x) { return x.j / x.page_size() < x.layers->shared_pages; });
    for (const bool later : {true, false}) {
      add({"page-is-shared-with"_id, later ? "a later" : "an earlier"}, [=](const Pair& x) {
        const std::span table(x.layers->page_ids);
        return std::ranges::any_of(
            later ? table.subspan(x.b + 1) : table.first(x.b),
            [&](const std::vector<Index>& ids) { return std::ranges::count(ids, x.page_id()) > 0; });
      });
    }
    add("on-shared-full-page"_id, [](const Pair& x) {
      const Index entry = x.j / x.page_size();
      const auto has_it_full = [&](Index b) {
        return b != x.b && entry < x.p().kv_len(b) / x.page_size() && x.page_id() >= 0 &&
               Pair{x.layers, b, x.h, x.i, x.j}.page_id() == x.page_id();
      };
      return entry < x.length() / x.page_size() &&
             std::ranges::any_of(std::views::iota(Index{0}, x.p().q.batch()), has_it_full);
    });
    add("after-first-page"_id, [](const Pair& x) { return x.j >= x.page_size(); });
    add("on-first-seen-page"_id, [](const Pair& x) {
      const Index first = x.layers->ends(x.b, x.h, x.i, 0);
      return first % x.page_size() > 0 && x.j / x.page_size() == first / x.page_size();
    });
  }

  void add_sequences() {
    const Case& c = first_.layers->c;
    const auto is_own = [](const Pair& x) { return x.j >= x.length() - x.p().q_len(x.b); };
    add({"key-among"_id, Statement(c.new_keys ? "new-keys"_id : "own-keys"_id)}, is_own);
    add({"key-among"_id, Statement(c.new_keys ? "cached-keys"_id : "earlier-keys"_id)}, std::not_fn(is_own));
    add({"at-least"_id, "j", "q_len"}, [](const Pair& x) { return x.j >= x.p().q_len(x.b); });
    add({"at-least"_id, "i", "kv_len"}, [](const Pair& x) { return x.i >= x.length(); });
    add({"at-least"_id, "j", "max_q_len"}, [](const Pair& x) {
      return x.j >= (x.p().q_lens.empty() ? x.p().q.rows() : std::ranges::max(x.p().q_lens));
    });
    for (Index tile = 16; tile <= 128; tile *= 2) {
      add({"past-rounded-length"_id, "i", "kv_len", tile},
          [=](const Pair& x) { return x.i >= round_up(x.length(), tile); });
      add({"past-rounded-length"_id, "j", "q_len", tile},
          [=](const Pair& x) { return x.j >= round_up(x.p().q_len(x.b), tile); });
    }
    add({"above"_id, "batch-index", 0}, [](const Pair& x) { return x.b > 0; });
    add({"above"_id, "place-in-group", 0}, [](const Pair& x) { return x.h % x.p().group() > 0; });
    add("head-is-last-in-group"_id, [](const Pair& x) { return (x.h + 1) % x.p().group() == 0; });
    if (c.is_ragged()) add_telling("lone-query"_id, [](const Pair& x) { return x.p().q_len(x.b) == 1; });
    for (Index tile = 2; tile <= 256 && c.is_ragged(); tile *= 2)
      add({"in-key-tail"_id, tile}, [=](const Pair& x) { return x.j >= x.length() / tile * tile; });
  }

  void add_segments() {
    const int32_t id = first_.key_id(first_.j);
    add({"segment-id-is"_id, id}, [=](const Pair& x) { return x.key_id(x.j) == id; });
    const auto own_id = [](const Pair& x) { return x.p().q_segments(x.b, 0, 0, x.i); };
    list.insert(list.begin(), {{"segment-id-beside"_id, "lower"},
                               [=](const Pair& x) { return x.key_id(x.j) < own_id(x); }});
    list.insert(list.begin(), {{"segment-id-beside"_id, "higher"},
                               [=](const Pair& x) { return x.key_id(x.j) > own_id(x); }});
    add("other-segment-between"_id, [](const Pair& x) {
      Index n = std::min(x.i, x.j);
      while (n < std::max(x.i, x.j) && x.key_id(n + 1) == x.key_id(n)) ++n;
      return n < std::max(x.i, x.j);
    });
    for (Index block = 1; block <= 128; block *= block == 1 ? 16 : 2) {
      for (Index tile = 16; tile <= 128; tile *= 2) {
        add("segment-ranges-apart"_id, [=](const Pair& x) {
          const auto query_id = [&](Index i) {
            return x.p().q_segments(x.b, 0, 0, std::min(i, x.p().q.rows() - 1));
          };
          const Index first_query = x.i / block * block, first_key = x.j / tile * tile;
          return query_id(first_query) > x.key_id(first_key + tile - 1) ||
                 x.key_id(first_key) > query_id(first_query + block - 1);
        });
      }
    }
    add("segment-id-negative"_id, [](const Pair& x) { return x.key_id(x.j) < 0; });
    for (Index tile = 16; tile <= 256; tile *= 2) {
      add("segment-ids-as-sorted"_id, [=](const Pair& x) {
        const Index first = x.j / tile * tile;
        return x.key_id(x.j) < x.key_id(first) || x.key_id(x.j) > x.key_id(first + tile - 1);
      });
    }
  }

  void add_ranks() {
    add("in-mesh-tail"_id, [](const Pair& x) { return x.j >= x.p().k.rows() / x.p().mesh * x.p().mesh; });
    add("slot-past-kv-len"_id, [](const Pair& x) { return x.gathered_slot() >= x.p().k.rows(); });
    add("slot-past-kv-lens"_id,
        [](const Pair& x) { return !x.p().kv_lens.empty() && x.gathered_slot() >= x.p().kv_lens[x.b]; });
    add("same-slot"_id,
        [](const Pair& x) { return x.layers->keys.locate(x.j).slot == x.layers->queries.locate(x.i).slot; });
    add(
        extra_ ? "own-slot-visible"_id : "own-slot-hidden"_id,
        [extra = extra_](const Pair& x) {
          const int32_t own = x.layers->key_tokens[x.query_rank()][x.layers->keys.locate(x.j).slot];
          return (own >= 0 && x.layers->asked(x.b, x.h, x.i, own) != 0) == extra;
        },
        "ring-masks-stay"_id);
    add_telling("key-on-own-rank"_id, [](const Pair& x) { return x.key_rank() == x.query_rank(); });
    add("key-on-next-rank"_id,
        [](const Pair& x) { return x.key_rank() == (x.query_rank() + 1) % x.p().mesh; });
    add("key-on-previous-rank"_id,
        [](const Pair& x) { return (x.key_rank() + 1) % x.p().mesh == x.query_rank(); });
    add_telling("key-on-other-rank"_id, [](const Pair& x) { return x.key_rank() != x.query_rank(); });
    add("key-on-later-rank"_id, [](const Pair& x) { return x.key_rank() > x.query_rank(); });
    add("key-on-earlier-rank"_id, [](const Pair& x) { return x.key_rank() < x.query_rank(); });
    add("key-on-last-rank"_id, [](const Pair& x) { return x.key_rank() == x.p().mesh - 1; });
    add("query-on-last-rank"_id, [](const Pair& x) { return x.query_rank() == x.p().mesh - 1; });
    add("query-not-on-first-rank"_id, [](const Pair& x) { return x.query_rank() > 0; });
  }

  Pair first_;
  bool extra_;
  StatementId verb_;
};

}  // namespace

PairLayers::PairLayers(const AttentionEvidence& evidence)
    : c(evidence.subject),
      p(evidence.problem),
      asked(visibility(p)),
      extent(c, kForEachPair, asked.shape()),
      queries(c.q_len, c.mesh, c.block_q, c.shard_order),
      keys(c.kv_len, c.mesh, c.block_kv, c.shard_order),
      ends({asked.batch(), asked.heads(), asked.rows(), 2}, -1) {
  for_each_row(asked.shape(), [&](Index b, Index h, Index i) {
    for (Index j = 0; j < asked.columns(); ++j) {
      if (asked(b, h, i, j) == 0) continue;
      if (ends(b, h, i, 0) < 0) ends(b, h, i, 0) = j;
      ends(b, h, i, 1) = j;
    }
  });
  if (c.is_paged()) {
    const StoredAttention stored(c, p);
    const PageTable& table = stored.pool().table;
    const auto is_shared = [&](const std::vector<Index>& own) {
      return shared_pages < std::ssize(own) && own[shared_pages] == table[0][shared_pages];
    };
    while (c.batch > 1 && std::ranges::all_of(table, is_shared)) ++shared_pages;
    page_ids = table;
    for (std::vector<Index>& own : page_ids) {
      for (Index& page : own) page = stored.pool().ids[page];
      table_entries = std::max(table_entries, c.batch * (std::ssize(own) + c.spare_entries));
    }
  }
  for (Index rank = 0; rank < c.mesh && c.mesh > 1; ++rank) key_tokens.push_back(keys.positions(rank));
  for (const Feature* feature : features()) {
    if (!feature->is_used(c) || feature->kind == Feature::Kind::kStorage) continue;
    AttentionProblem without = p;
    feature->turn_off(without);
    visible_without[feature] = visibility(without);
  }
}

std::vector<Variable> pair_variables(const std::vector<Pair>& pairs) {
  using Of = const Pair&;
  std::vector<Variable> list;
  const auto add = [&](const char* name, Index (*of)(Of), bool applies = true, Unit unit = Unit::kTokens) {
    if (applies)
      list.push_back(
          {{"value"_id, name}, [&pairs, of](size_t n) { return static_cast<double>(of(pairs[n])); }, unit});
  };
  const Case& c = pairs.front().layers->c;
  add("j", [](Of x) { return x.j; });
  add("i", [](Of x) { return x.i; });
  add("position(i)", [](Of x) { return query_position(x.p(), x.b, x.i); });
  for (const CallSize& size : call_sizes(Numbers::kWhole)) {
    if (!std::string_view(size.name).ends_with("_dim"))
      list.push_back({{"value"_id, size.name},
                      [&pairs, size](size_t n) { return size.in(pairs[n].layers->extent, pairs[n].b); },
                      size.unit,
                      size.is_tile});
  }
  add(
      "(i * group + h % group)", [](Of x) { return x.i * x.p().group() + x.h % x.p().group(); },
      c.heads > c.kv_heads);
  add("(q_len - i)", [](Of x) { return x.p().q_len(x.b) - x.i; });
  add("first_key(i)", [](Of x) { return x.layers->ends(x.b, x.h, x.i, 0); });
  add("first_key(0)", [](Of x) { return x.layers->ends(x.b, x.h, 0, 0); });
  add("last_key(i)", [](Of x) { return x.layers->ends(x.b, x.h, x.i, 1); });
  add(
      "head", [](Of x) { return x.h; }, true, Unit::kHeads);
  add(
      "batch", [](Of x) { return x.b; }, true, Unit::kSequences);
  add(
      "slot(j)", [](Of x) { return x.j % x.page_size(); }, c.is_paged());
  add(
      "page(j)", [](Of x) { return x.j / x.page_size(); }, c.is_paged(), Unit::kPages);
  add(
      "page_id(j)", [](Of x) { return x.page_id(); }, c.is_paged(), Unit::kPages);
  add(
      "shared_pages", [](Of x) { return x.layers->shared_pages; }, c.is_paged(), Unit::kAny);
  add(
      "table_entries", [](Of x) { return x.layers->table_entries; }, c.is_paged(), Unit::kPages);
  add(
      "rank(j)", [](Of x) { return x.key_rank(); }, c.mesh > 1, Unit::kRanks);
  add(
      "rank(i)", [](Of x) { return x.query_rank(); }, c.mesh > 1, Unit::kRanks);
  add(
      "ring_step(j)", [](Of x) { return (x.query_rank() - x.key_rank() + x.p().mesh) % x.p().mesh; },
      c.mesh > 1 && c.exchange == Exchange::kRing, Unit::kRanks);
  add(
      "local(j)", [](Of x) { return x.layers->keys.locate(x.j).slot; }, c.mesh > 1);
  add(
      "local(i)", [](Of x) { return x.layers->queries.locate(x.i).slot; }, c.mesh > 1);
  add(
      "queries_on_rank(i)", [](Of x) { return x.layers->queries.valid_length(x.query_rank()); }, c.mesh > 1);
  add(
      "keys_on_rank(i)", [](Of x) { return x.layers->keys.valid_length(x.query_rank()); }, c.mesh > 1);
  add(
      "segment(j)", [](Of x) -> Index { return x.key_id(x.j); }, c.segments != Segments::kNone,
      Unit::kSequences);
  add(
      "segment(i)", [](Of x) -> Index { return x.p().q_segments(x.b, 0, 0, x.i); },
      c.segments != Segments::kNone, Unit::kSequences);
  return list;
}

std::vector<Trait> plain_traits(std::span<const Pair> differing, StatementId verb) {
  return Traits(differing, verb).list;
}

}  // namespace attncheck
