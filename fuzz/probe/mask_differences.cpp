// Finds the rule by which a mask that was read back differs from the one asked for.
#include <map>
#include "fuzz/case/feature.hpp"
#include "fuzz/probe/locate.hpp"
#include "fuzz/probe/readback.hpp"
#include "reference/masks.hpp"
#include "reference/shards.hpp"

namespace attncheck {
namespace {

// What the traits need to know of a reading, beyond its two masks.
struct Layers {
  Layers(const Case& c, const AttentionProblem& p, const Tensor<uint8_t>& asked)
      : queries(c.q_len, c.mesh, c.block_q, c.shard_order),
        keys(c.kv_len, c.mesh, c.block_kv, c.shard_order),
        ends({asked.batch(), asked.heads(), asked.rows(), 2}, -1) {
    for_each_row(asked.shape(), [&](Index b, Index h, Index i) {
      for (Index j = 0; j < asked.columns(); ++j) {
        if (asked(b, h, i, j) == 0) continue;
        if (ends(b, h, i, 0) < 0) ends(b, h, i, 0) = j;
        ends(b, h, i, 1) = j;
      }
    });
    for (Index rank = 0; rank < c.mesh && c.mesh > 1; ++rank) key_tokens.push_back(keys.positions(rank));
    for (const Feature* feature : features()) {
      if (!feature->is_used(c) || feature->kind == Feature::Kind::kStorage) continue;
      AttentionProblem without = p;
      feature->turn_off(without);
      visible_without[feature] = visibility(without);
    }
  }

  ShardPlan queries, keys;
  Tensor<Index> ends;  // the first and the last key that each query should see, or -1
  std::vector<std::vector<int32_t>> key_tokens;
  std::map<const Feature*, Tensor<uint8_t>> visible_without;
};

// Query i and key j.
struct Pair {
  const MaskReading* reading;
  const Layers* layers;
  Index b, h, i, j;

  const AttentionProblem& p() const { return reading->evidence->problem; }
  Index offset() const { return j - query_position(p(), b, i); }
  Index length() const { return p().kv_len(b); }
  Index page_size() const { return reading->evidence->subject.page_size; }
  bool is_seen_by(Index query) const {
    return reading->asked(b, h, std::min(query, p().q_len(b) - 1), j) != 0;
  }
  Index query_rank() const { return layers->queries.locate(i).rank; }
  Index key_rank() const { return layers->keys.locate(j).rank; }
  Index gathered_slot() const {
    return key_rank() * layers->keys.block_padded_length() + layers->keys.locate(j).slot;
  }
  int32_t key_id(Index key) const { return p().kv_segments(b, 0, 0, std::min(key, p().k.rows() - 1)); }
};

struct Trait {
  Statement what;
  std::function<bool(const Pair&)> holds;
  Statement by_itself{};  // the whole rule, if this trait alone picks out the pairs
};

class Traits {
 public:
  Traits(std::span<const Pair> differing, bool extra, StatementId verb, bool with_reaches)
      : first_(differing.front()), extra_(extra), verb_(verb) {
    add_edges();
    if (extra) add_hiders();
    if (first_.reading->evidence->subject.is_paged()) add_pages();
    add_limits(differing);
    add_tiles(differing);
    if (!first_.p().kv_segments.empty()) add_segments();
    if (first_.p().mesh > 1) add_ranks();
    add_sequences();
    if (with_reaches) add_reaches();
    std::erase_if(list_, [&](const Trait& trait) { return !std::ranges::all_of(differing, trait.holds); });
  }

  // Those that all the differing pairs have, the plainest first.
  const std::vector<Trait>& shared() const { return list_; }

 private:
  void add(Statement what, std::function<bool(const Pair&)> holds, Statement by_itself = {}) {
    list_.push_back({std::move(what), std::move(holds), std::move(by_itself)});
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
      add({edge, "kv_lens[b]"}, [=](const Pair& x) { return x.j == x.p().kv_lens[x.b] - 1 + step; },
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
    add("query-is-last"_id, [](const Pair& x) { return x.i == x.p().q.rows() - 1; });
    if (p.prefix > 0) add("in-prefix"_id, [](const Pair& x) { return x.j < x.p().prefix; });
    if (p.group() > 1)
      add("within-place-in-group"_id,
          [](const Pair& x) { return x.offset() > 0 && x.offset() <= x.h % x.p().group(); });
  }

  void add_hiders() {
    for (const Feature* feature : features()) {
      add({"hidden-only-by"_id, feature->name}, [=](const Pair& x) {
        const auto without = x.layers->visible_without.find(feature);
        return without != x.layers->visible_without.end() && without->second(x.b, x.h, x.i, x.j) != 0;
      });
    }
    add("in-empty-row"_id, [](const Pair& x) {
      const uint8_t* row = x.reading->asked.row(x.b, x.h, x.i);
      return std::count(row, row + x.reading->asked.columns(), 0) == x.reading->asked.columns();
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
      if (least > 0 && least % 8 == 0)
        add({"at-least"_id, name, least}, [least, of = index](const Pair& x) { return of(x) >= least; });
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
      add({"after-hidden-tile"_id, tile}, [=](const Pair& x) {
        const uint8_t* row = x.reading->asked.row(x.b, x.h, x.i);
        for (Index first = 0; first + tile <= x.j; first += tile) {
          if (std::count(row + first, row + first + tile, 0) == tile) return true;
        }
        return false;
      });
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
    add("on-first-seen-page"_id, [](const Pair& x) {
      const Index first = x.layers->ends(x.b, x.h, x.i, 0);
      return first % x.page_size() > 0 && x.j / x.page_size() == first / x.page_size();
    });
  }

  void add_sequences() {
    const Case& c = first_.reading->evidence->subject;
    const auto is_own = [](const Pair& x) { return x.j >= x.length() - x.p().q_len(x.b); };
    add({"key-among"_id, Statement(c.new_keys ? "new-keys"_id : "own-keys"_id)}, is_own);
    add({"key-among"_id, Statement(c.new_keys ? "cached-keys"_id : "earlier-keys"_id)}, std::not_fn(is_own));
    add({"at-least"_id, "j", "q_len"}, [](const Pair& x) { return x.j >= x.p().q_len(x.b); });
    add({"at-least"_id, "i", "kv_len"}, [](const Pair& x) { return x.i >= x.length(); });
    add({"above"_id, "batch-index", 0}, [](const Pair& x) { return x.b > 0; });
    add({"above"_id, "place-in-group", 0}, [](const Pair& x) { return x.h % x.p().group() > 0; });
    add("head-is-last-in-group"_id, [](const Pair& x) { return (x.h + 1) % x.p().group() == 0; });
    if (c.is_ragged()) add("lone-query"_id, [](const Pair& x) { return x.p().q_len(x.b) == 1; });
    for (Index tile = 2; tile <= 256 && c.is_ragged(); tile *= 2)
      add({"in-key-tail"_id, tile}, [=](const Pair& x) { return x.j >= x.length() / tile * tile; });
  }

  // Kernels find the range of keys for a whole tile of queries, and in whole tiles of keys.
  void add_reaches() {
    add({"as-for-query"_id, Statement("of-sequence"_id, "last")},
        [extra = extra_](const Pair& x) { return x.is_seen_by(x.p().q.rows()) == extra; });
    add({"as-for-query"_id, Statement("of-sequence"_id, "first")},
        [extra = extra_](const Pair& x) { return x.is_seen_by(0) == extra; });
    for (Index tile = 128; tile >= 4; tile /= 2) {
      for (const Index last : {0, 1}) {
        const char* const end = last != 0 ? "last" : "first";
        add({"as-for-query"_id, Statement("of-tile"_id, end, tile)}, [=, extra = extra_](const Pair& x) {
          return x.is_seen_by(x.i / tile * tile + last * (tile - 1)) == extra;
        });
        add({"in-tile-of-end"_id, end, tile}, [=](const Pair& x) {
          const Index key = x.layers->ends(x.b, x.h, x.i, last);
          return key >= 0 && x.j / tile == key / tile;
        });
      }
    }
  }

  void add_segments() {
    const int32_t id = first_.key_id(first_.j);
    add({"segment-id-is"_id, id}, [=](const Pair& x) { return x.key_id(x.j) == id; });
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
          return (own >= 0 && x.reading->asked(x.b, x.h, x.i, own) != 0) == extra;
        },
        "ring-masks-stay"_id);
    add("key-on-own-rank"_id, [](const Pair& x) { return x.key_rank() == x.query_rank(); });
    add("key-on-next-rank"_id,
        [](const Pair& x) { return x.key_rank() == (x.query_rank() + 1) % x.p().mesh; });
    add("key-on-previous-rank"_id,
        [](const Pair& x) { return (x.key_rank() + 1) % x.p().mesh == x.query_rank(); });
    add("key-on-other-rank"_id, [](const Pair& x) { return x.key_rank() != x.query_rank(); });
    add("key-on-later-rank"_id, [](const Pair& x) { return x.key_rank() > x.query_rank(); });
    add("key-on-earlier-rank"_id, [](const Pair& x) { return x.key_rank() < x.query_rank(); });
    add("key-on-last-rank"_id, [](const Pair& x) { return x.key_rank() == x.p().mesh - 1; });
    add("query-on-last-rank"_id, [](const Pair& x) { return x.query_rank() == x.p().mesh - 1; });
    add("query-not-on-first-rank"_id, [](const Pair& x) { return x.query_rank() > 0; });
  }

  Pair first_;
  bool extra_;
  StatementId verb_;
  std::vector<Trait> list_;
};

Statement example_of(std::span<const Pair> differing, StatementId verb) {
  const AttentionProblem& p = differing.front().p();
  std::set<Index> queries, keys;
  for (const Pair& pair : differing) {
    if (&pair.p() != &p) break;
    queries.insert(pair.i);
    keys.insert(pair.j);
  }
  return {"mask-example"_id,          p.q.rows(), p.k.rows(),
          indices_on("row", queries), verb,       indices_on("key", keys)};
}

// Takes the shared trait that leaves the fewest `others`, until none is left or none helps.
Statement rule_for(std::span<const Pair> differing, std::vector<Pair> others, bool extra, StatementId verb,
                   bool with_reaches) {
  constexpr size_t kMostTraits = 3;
  const Traits traits(differing, extra, verb, with_reaches);
  std::vector<const Trait*> chosen;
  while (!others.empty() && chosen.size() < kMostTraits) {
    const Trait* best = nullptr;
    Index fewest = std::ssize(others) * 3 / 4 + 1;
    for (const Trait& trait : traits.shared()) {
      const Index left = std::ranges::count_if(others, trait.holds);
      if (left < fewest) std::tie(best, fewest) = std::pair(&trait, left);
    }
    if (best == nullptr) break;
    chosen.push_back(best);
    std::erase_if(others, std::not_fn(best->holds));
  }
  if (chosen.empty() && others.empty()) return extra ? "sees-every-key"_id : "sees-no-key"_id;
  if (chosen.empty() || others.size() > 4 * differing.size()) return example_of(differing, verb);
  if (others.empty() && chosen.size() == 1 && chosen[0]->by_itself) return chosen[0]->by_itself;
  Statements clauses;
  clauses.reserve(chosen.size());
  for (const Trait* trait : chosen) clauses.push_back(trait->what);
  return {others.empty() ? "pairs-when"_id : "some-pairs-where"_id, verb, clauses};
}

}  // namespace

Diagnosis mask_difference(std::span<const MaskReading> readings, Statement lead, StatementId lacking) {
  std::vector<Layers> layers;
  layers.reserve(readings.size());
  for (const MaskReading& reading : readings)
    layers.emplace_back(reading.evidence->subject, reading.evidence->problem, reading.asked);

  Statements differences;
  for (const bool extra : {true, false}) {
    std::vector<Pair> differing, others;
    for (size_t n = 0; n < readings.size(); ++n) {
      const MaskReading& reading = readings[n];
      if (reading.asked == reading.applied) continue;
      for_each_row(reading.asked.shape(), [&](Index b, Index h, Index i) {
        for (Index j = 0; j < reading.asked.columns() && i < reading.evidence->problem.q_len(b); ++j) {
          if ((reading.asked(b, h, i, j) == 0) != extra) continue;
          (reading.asked(b, h, i, j) != reading.applied(b, h, i, j) ? differing : others)
              .push_back({&reading, &layers[n], b, h, i, j});
        }
      });
    }
    if (differing.empty()) continue;
    // The traits of a tile's reach are so many that one of them nearly always fits in part.
    const StatementId verb = extra ? "also-sees"_id : lacking;
    const auto is_exact = [](const Statement& rule) {
      return !rule.is("some-pairs-where"_id) && !rule.is("mask-example"_id);
    };
    const auto clauses = [](const Statement& rule) {
      return rule.is("pairs-when"_id) ? std::get<Statements>(rule.parameters.back()).size() : 1;
    };
    const Statement plain = rule_for(differing, others, extra, verb, false);
    const Statement reaching = is_exact(plain) && clauses(plain) == 1
                                   ? plain
                                   : rule_for(differing, std::move(others), extra, verb, true);
    const bool is_better = is_exact(reaching) && clauses(reaching) < (is_exact(plain) ? clauses(plain) : 3);
    differences.push_back(is_better ? reaching : plain);
  }
  if (differences.size() == 2 && differences[0] == differences[1]) differences.pop_back();
  if (differences.empty()) return {};
  lead.parameters.emplace_back(differences);
  Diagnosis found = lead;
  if (std::ranges::any_of(differences, [](const Statement& rule) { return rule.is("mask-example"_id); }))
    found.cause = {};
  return found;
}

bool has_exact_rules(const Diagnosis& mask) {
  const auto* const rules =
      mask.cause.parameters.empty() ? nullptr : std::get_if<Statements>(&mask.cause.parameters.back());
  return mask.cause && (rules == nullptr || std::ranges::none_of(*rules, [](const Statement& rule) {
                          return rule.is("some-pairs-where"_id);
                        }));
}

}  // namespace attncheck
