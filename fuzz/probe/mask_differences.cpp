#include "fuzz/probe/mask_differences.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "fuzz/protocol/wording.hpp"
#include "reference/masks.hpp"
#include "reference/shards.hpp"

namespace attncheck {
namespace {

using sharding::BlockClass;

// Where a reading's tokens lie on the mesh.
struct Shards {
  explicit Shards(const Case& c)
      : queries(c.q_len, c.mesh, c.block_q, c.shard_order),
        keys(c.kv_len, c.mesh, c.block_kv, c.shard_order) {
    for (Index rank = 0; rank < c.mesh && c.mesh > 1; ++rank) {
      query_tokens.push_back(queries.positions(rank));
      key_tokens.push_back(keys.positions(rank));
    }
  }

  ShardPlan queries, keys;
  std::vector<std::vector<int32_t>> query_tokens, key_tokens;
};

// Query i and key j.
struct Pair {
  const MaskReading* reading;
  const Shards* shards;
  Index b, h, i, j;

  const AttentionProblem& p() const { return reading->evidence->problem; }
  Index offset() const { return j - query_position(p(), i); }
  Index query_rank() const { return shards->queries.locate(i).rank; }
  Index key_rank() const { return shards->keys.locate(j).rank; }
  Index gathered_slot() const {
    return key_rank() * shards->keys.block_padded_length() + shards->keys.locate(j).slot;
  }
  int32_t key_id(Index key) const { return p().kv_segments(b, 0, 0, std::min(key, p().k.rows() - 1)); }

  // Of the pair's block of the mask, in that batch and head; or of its four corners alone.
  BlockClass block_class(Index batch, Index head, bool corners) const {
    const auto block_of = [](const ShardPlan& plan, const auto& tokens, Index token) {
      const sharding::Place place = plan.locate(token);
      return std::span(tokens[place.rank]).subspan(place.slot / plan.block() * plan.block(), plan.block());
    };
    const std::span rows = block_of(shards->queries, shards->query_tokens, i);
    const std::span columns = block_of(shards->keys, shards->key_tokens, j);
    const auto step = [&](auto tokens) { return corners ? std::max<size_t>(1, tokens.size() - 1) : 1; };
    bool shown = false, hidden = false;
    for (size_t r = 0; r < rows.size() && !(shown && hidden); r += step(rows)) {
      for (size_t c = 0; c < columns.size(); c += step(columns))
        (rows[r] >= 0 && columns[c] >= 0 && p().mask(batch, head, rows[r], columns[c]) != 0 ? shown
                                                                                            : hidden) = true;
    }
    return !shown ? BlockClass::kEmpty : hidden ? BlockClass::kPartial : BlockClass::kFull;
  }
};

struct Trait {
  std::string text;
  std::function<bool(const Pair&)> holds;
  std::string by_itself{};  // the whole sentence, if this trait alone picks out the pairs
};

class Traits {
 public:
  Traits(std::span<const Pair> differing, bool extra)
      : first_(differing.front()), extra_(extra), verb_(extra ? "also sees" : "does not see") {
    add_edges();
    if (extra) add_hiders();
    add_limits(differing);
    add_tiles(differing);
    if (!first_.p().kv_segments.empty()) add_segments();
    if (first_.p().mesh > 1) add_ranks();
    if (first_.p().mesh > 1 && !first_.p().mask.empty()) add_blocks();
    std::erase_if(list_, [&](const Trait& trait) { return !std::ranges::all_of(differing, trait.holds); });
  }

  // Those that all the differing pairs have, the plainest first.
  const std::vector<Trait>& shared() const { return list_; }

 private:
  void add(std::string text, std::function<bool(const Pair&)> holds, std::string by_itself = {}) {
    list_.push_back({std::move(text), std::move(holds), std::move(by_itself)});
  }

  void add_edges() {
    const AttentionProblem& p = first_.p();
    const Index step = extra_ ? 1 : 0;
    const auto window = [&](const char* side) {
      return fmt::format(
          "the window is one too {0} on the {1}. Both ends of a window count here, so if that is meant, pass "
          "the kernel {1} {2} 1",
          extra_ ? "wide" : "narrow", side, extra_ ? '-' : '+');
    };
    if (p.window_left) {
      add(
          extra_ ? "j is just left of the window" : "j is the window's leftmost key",
          [=](const Pair& x) { return x.offset() == -x.p().window_left.value_or(0) - step; }, window("left"));
    }
    if (p.window_right) {
      add(
          extra_ ? "j is just right of the window" : "j is the window's rightmost key",
          [=](const Pair& x) { return x.offset() == x.p().window_right.value_or(0) + step; },
          window("right"));
    }
    if (p.prefix > 0) {
      add(
          extra_ ? "j = prefix" : "j = prefix - 1",
          [=](const Pair& x) { return x.j == x.p().prefix - 1 + step; }, "the prefix is off by one");
    }
    if (!p.kv_lens.empty()) {
      add(
          extra_ ? "j = kv_lens[b]" : "j = kv_lens[b] - 1",
          [=](const Pair& x) { return x.j == x.p().kv_lens[x.b] - 1 + step; }, "kv_lens is off by one");
    }
    add(
        "j is the last key", [](const Pair& x) { return x.j == x.p().k.rows() - 1; },
        fmt::format("a query {} the last key", verb_));
    add(
        "j = 0", [](const Pair& x) { return x.j == 0; }, fmt::format("a query {} key 0", verb_));
    const Index offset = first_.offset();
    const std::string key = offset == 0 ? "i" : fmt::format("i{:+}", offset);
    add(
        "j = " + key, [=](const Pair& x) { return x.offset() == offset; },
        fmt::format("query i {} key {}", verb_, key));
    add("i is the last query", [](const Pair& x) { return x.i == x.p().q.rows() - 1; });
    if (p.prefix > 0) add("j < prefix", [](const Pair& x) { return x.j < x.p().prefix; });
    if (first_.reading->evidence->subject.heads > p.k.heads()) {
      add("j - i is at most the head's place in its group",
          [](const Pair& x) { return x.offset() > 0 && x.offset() <= x.h % x.p().group(); });
    }
  }

  // Each says that one condition hides the key, and then that none of the others does.
  void add_hiders() {
    const std::vector<std::pair<const char*, bool (*)(const Pair&)>> hiders{
        {"the causal mask",
         [](const Pair& x) { return x.p().causal && x.offset() > 0 && x.j >= x.p().prefix; }},
        {"the window",
         [](const Pair& x) {
           return x.offset() < -x.p().window_left.value_or(INT32_MAX) ||
                  x.offset() > x.p().window_right.value_or(INT32_MAX);
         }},
        {"kv_lens", [](const Pair& x) { return !x.p().kv_lens.empty() && x.j >= x.p().kv_lens[x.b]; }},
        {"its segment id",
         [](const Pair& x) {
           return !x.p().q_segments.empty() && x.p().q_segments(x.b, 0, 0, x.i) != x.key_id(x.j);
         }},
        {"the mask",
         [](const Pair& x) { return !x.p().mask.empty() && x.p().mask(x.b, x.h, x.i, x.j) == 0; }},
        {"the bias",
         [](const Pair& x) { return !x.p().bias.empty() && std::isinf(x.p().bias(x.b, x.h, x.i, x.j)); }}};
    for (size_t n = 0; n < hiders.size(); ++n) {
      add(fmt::format("only {} should hide j", hiders[n].first), [=](const Pair& x) {
        return hiders[n].second(x) &&
               std::ranges::count_if(hiders, [&](const auto& hider) { return hider.second(x); }) == 1;
      });
    }
    add("i should see no key", [](const Pair& x) {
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
        {"the head's place in its group", [](const Pair& x) { return x.h % x.p().group(); }},
        {"the head", [](const Pair& x) { return x.h; }},
        {"the batch", [](const Pair& x) { return x.b; }}};
    for (const auto& [name, index] : indices) {
      const Index least = index(*std::ranges::min_element(differing, {}, index));
      if (least > 0 && least % 8 == 0)
        add(fmt::format("{} >= {}", name, least),
            [least, of = index](const Pair& x) { return of(x) >= least; });
    }
  }

  void add_tiles(std::span<const Pair> differing) {
    for (Index tile = 256; tile >= 2; tile /= 2) {
      add(fmt::format("j % {} = 0", tile), [=](const Pair& x) { return x.j % tile == 0; });
      add(fmt::format("j % {} = {}", tile, tile - 1), [=](const Pair& x) { return x.j % tile == tile - 1; });
      add(fmt::format("i % {} = {}", tile, tile - 1), [=](const Pair& x) { return x.i % tile == tile - 1; });
    }
    for (Index tile = 2; tile <= 256; tile *= 2) {
      // Within the first tile these would hold for any pair.
      if (std::ranges::max(differing, {}, &Pair::j).j >= tile) {
        add(fmt::format("j is past the last multiple of {} keys", tile),
            [=](const Pair& x) { return x.j >= x.p().k.rows() / tile * tile; });
      }
      if (std::ranges::max(differing, {}, &Pair::i).i >= tile) {
        add(fmt::format("i is past the last multiple of {} queries", tile),
            [=](const Pair& x) { return x.i >= x.p().q.rows() / tile * tile; });
      }
    }
    for (Index tile = 256; tile >= 16 && !extra_; tile /= 2) {
      add(fmt::format("i sees no key of some tile of {} before j's", tile), [=](const Pair& x) {
        const uint8_t* row = x.reading->asked.row(x.b, x.h, x.i);
        for (Index first = 0; first + tile <= x.j; first += tile) {
          if (std::count(row + first, row + first + tile, 0) == tile) return true;
        }
        return false;
      });
    }
    add("j > 0", [](const Pair& x) { return x.j > 0; });
  }

  void add_segments() {
    const int32_t id = first_.key_id(first_.j);
    add(fmt::format("j's segment id is {}", id), [=](const Pair& x) { return x.key_id(x.j) == id; });
    add("j's segment id is negative", [](const Pair& x) { return x.key_id(x.j) < 0; });
    for (Index tile = 16; tile <= 256; tile *= 2) {
      add("j's segment id is not between those at the ends of its tile, as if ids were sorted",
          [=](const Pair& x) {
            const Index first = x.j / tile * tile;
            return x.key_id(x.j) < x.key_id(first) || x.key_id(x.j) > x.key_id(first + tile - 1);
          });
    }
  }

  void add_ranks() {
    add("j is past the last multiple of mesh",
        [](const Pair& x) { return x.j >= x.p().k.rows() / x.p().mesh * x.p().mesh; });
    add("j's slot among the gathered, padded shards is kv_len or more",
        [](const Pair& x) { return x.gathered_slot() >= x.p().k.rows(); });
    add("j's slot among the gathered, padded shards is kv_lens[b] or more",
        [](const Pair& x) { return !x.p().kv_lens.empty() && x.gathered_slot() >= x.p().kv_lens[x.b]; });
    add("j has the same local position as i",
        [](const Pair& x) { return x.shards->keys.locate(x.j).slot == x.shards->queries.locate(x.i).slot; });
    const char* unrotated =
        "visiting keys are masked as the rank's own keys in their slots are, as if ids, "
        "positions or padding did not travel with them";
    add(
        fmt::format("the key in j's slot on i's own rank is {}", extra_ ? "visible" : "hidden or padding"),
        [extra = extra_](const Pair& x) {
          const int32_t own = x.shards->key_tokens[x.query_rank()][x.shards->keys.locate(x.j).slot];
          return (own >= 0 && x.reading->asked(x.b, x.h, x.i, own) != 0) == extra;
        },
        unrotated);
    add("j is on i's own rank", [](const Pair& x) { return x.key_rank() == x.query_rank(); });
    add("j is on the next rank in the ring",
        [](const Pair& x) { return x.key_rank() == (x.query_rank() + 1) % x.p().mesh; });
    add("j is on the rank before in the ring",
        [](const Pair& x) { return (x.key_rank() + 1) % x.p().mesh == x.query_rank(); });
    add("j is on another rank", [](const Pair& x) { return x.key_rank() != x.query_rank(); });
    add("j is on a later rank", [](const Pair& x) { return x.key_rank() > x.query_rank(); });
    add("j is on an earlier rank", [](const Pair& x) { return x.key_rank() < x.query_rank(); });
    add("j is on the last rank", [](const Pair& x) { return x.key_rank() == x.p().mesh - 1; });
    add("i is on the last rank", [](const Pair& x) { return x.query_rank() == x.p().mesh - 1; });
    add("i is not on rank 0", [](const Pair& x) { return x.query_rank() > 0; });
  }

  void add_blocks() {
    const BlockClass kind = extra_ ? BlockClass::kFull : BlockClass::kEmpty;
    const char* word = extra_ ? "full" : "empty";
    add("their block of the mask is full",
        [](const Pair& x) { return x.block_class(x.b, x.h, false) == BlockClass::kFull; });
    add(fmt::format("their block of the mask is {} in head 0", word),
        [=](const Pair& x) { return x.block_class(x.b, 0, false) == kind; });
    add(fmt::format("their block of the mask is {} in batch 0", word),
        [=](const Pair& x) { return x.block_class(0, x.h, false) == kind; });
    add(fmt::format("their block of the mask looks {} at its four corners", word),
        [=](const Pair& x) { return x.block_class(x.b, x.h, true) == kind; });
  }

  Pair first_;
  bool extra_;
  const char* verb_;
  std::vector<Trait> list_;
};

std::string example_of(std::span<const Pair> differing, const char* verb) {
  const AttentionProblem& p = differing.front().p();
  std::set<Index> queries, keys;
  for (const Pair& pair : differing) {
    if (&pair.p() != &p) break;
    queries.insert(pair.i);
    keys.insert(pair.j);
  }
  return fmt::format("at q_len={} kv_len={}, in {}, a query {} {}", p.q.rows(), p.k.rows(),
                     named_ranges("row", queries), verb, named_ranges("key", keys));
}

// Takes the shared trait that leaves the fewest `others`, until none is left or none helps.
std::string rule_for(std::span<const Pair> differing, std::vector<Pair> others, bool extra) {
  constexpr size_t kMostTraits = 3;
  const char* verb = extra ? "also sees" : "does not see";
  const Traits traits(differing, extra);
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
  if (chosen.empty() && others.empty()) return extra ? "a query sees every key" : "a query sees no key";
  if (chosen.empty() || others.size() > 4 * differing.size()) return example_of(differing, verb);
  if (others.empty() && chosen.size() == 1 && !chosen[0]->by_itself.empty()) return chosen[0]->by_itself;
  std::vector<std::string> clauses;
  clauses.reserve(chosen.size());
  for (const Trait* trait : chosen) clauses.push_back(trait->text);
  return fmt::format("query i {} key j {} {}", verb, others.empty() ? "when" : "in some pairs where",
                     listed(clauses));
}

}  // namespace

std::string mask_difference(std::span<const MaskReading> readings) {
  std::vector<Shards> shards;
  shards.reserve(readings.size());
  for (const MaskReading& reading : readings) shards.emplace_back(reading.evidence->subject);

  std::vector<std::string> differences;
  for (const bool extra : {true, false}) {
    std::vector<Pair> differing, others;
    for (size_t n = 0; n < readings.size(); ++n) {
      const MaskReading& reading = readings[n];
      if (reading.asked == reading.applied) continue;
      for_each_row(reading.asked.shape(), [&](Index b, Index h, Index i) {
        for (Index j = 0; j < reading.asked.columns(); ++j) {
          if ((reading.asked(b, h, i, j) == 0) != extra) continue;
          (reading.asked(b, h, i, j) != reading.applied(b, h, i, j) ? differing : others)
              .push_back({&reading, &shards[n], b, h, i, j});
        }
      });
    }
    if (!differing.empty()) differences.push_back(rule_for(differing, std::move(others), extra));
  }
  if (differences.size() == 2 && differences[0] == differences[1]) differences.pop_back();
  return fmt::format("{}", fmt::join(differences, "; "));
}

}  // namespace attncheck
