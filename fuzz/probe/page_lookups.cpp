// Other ways in which a kernel might find a key's slot through the table.
#include "fuzz/probe/misindexing.hpp"
#include "fuzz/probe/slot_rules.hpp"
#include "reference/masks.hpp"

namespace attncheck {
namespace {

// The slot that key n of sequence b is read from, or -1 where there is no such, and the kernel may use any.
using Lookup = std::function<Index(Read, Index b, Index n)>;

Outcome looks_up(const Lookup& slot_for, Read reading, bool may_wrap = true) {
  Index known = 0, unknown = 0;
  const auto agrees = [&](const SlotRow& row) {
    const std::vector<Index>& own = reading.stored.key_slots().of[row.b];
    SlotSet slots, twice;
    Index outside = 0;
    for (Index n = 0; n < std::ssize(own); ++n) {
      if (!row.wanted.contains(own[n])) continue;
      const Index slot = slot_for(reading, row.b, n);
      if (slot < 0 || slot >= reading.slot_count()) {
        ++outside;
      } else if (!row.used.contains(slot)) {
        return false;
      } else if (!slots.insert(slot).second) {
        twice.insert(slot);
      }
    }
    if (row.used != row.wanted) {
      known += std::ranges::count_if(
          slots, [&](Index slot) { return !row.wanted.contains(slot) || twice.contains(slot); });
      unknown += outside;
    }
    // Unless it wraps, an index that leads outside does not come back to the right slots.
    const Index kept = may_wrap ? 0 : std::ranges::count_if(row.used, [&](Index slot) {
      return !slots.contains(slot) && row.wanted.contains(slot);
    });
    return std::ssize(row.used) <= std::ssize(slots) + outside && (kept < 4 || 2 * kept <= outside) &&
           (outside > 0 || std::ranges::includes(twice, row.repeated));
  };
  if (!std::ranges::all_of(reading.wrong, agrees) || !std::ranges::all_of(reading.rows, agrees))
    return Outcome::kFail;
  return known > 0 && known >= unknown ? Outcome::kPass : Outcome::kInconclusive;
}

class Lookups {
 public:
  // The numbers in the statements are those of the first reading.
  explicit Lookups(const Readings& readings) : first_(readings.front()) {
    add_other_pages();
    if (first_.c.key_indices) return;
    add_other_sizes();
    add_other_entries(
        *std::ranges::max_element(readings, {}, [](Read each) { return each.c.batch * table_width(each); }));
    add_other_keys(*std::ranges::max_element(readings, {}, [](Read each) { return each.c.kv_len; }));
  }

  std::vector<std::pair<Statement, Lookup>> list;

 private:
  // Each gives the place in the pool of a sequence's n-th page.
  void add_other_pages() {
    static constexpr auto kPage = [](const PageTable& table, Index b, Index n) {
      return n < std::ssize(table[b]) ? table[b][n] : -1;
    };
    const auto add = [&](StatementId id, Index (*page)(const PageTable&, Index b, Index n)) {
      list.emplace_back(id, [=](Read reading, Index b, Index n) {
        const Index size = reading.c.page_size, place = page(reading.stored.pool().table, b, n / size);
        return place < 0 ? -1 : place * size + n % size;
      });
    };
    add("pages-taken-as-consecutive"_id,
        [](const PageTable& table, Index b, Index n) { return kPage(table, b, 0) + n; });
    add("table-ignored"_id, [](const PageTable& table, Index b, Index n) {
      for (Index earlier = 0; earlier < b; ++earlier) n += std::ssize(table[earlier]);
      return n;
    });
    add("first-row-of-table"_id, [](const PageTable& table, Index, Index n) { return kPage(table, 0, n); });
    add("first-page-repeated"_id, [](const PageTable& table, Index b, Index) { return kPage(table, b, 0); });
    add("pages-in-order-of-ids"_id, [](const PageTable& table, Index b, Index n) {
      PageTable sorted{table[b]};
      std::ranges::sort(sorted[0]);
      return kPage(sorted, 0, n);
    });
    add("page-id-off-by-one"_id,
        [](const PageTable& table, Index b, Index n) { return kPage(table, b, n) + 1; });
    add("page-id-off-by-one"_id,
        [](const PageTable& table, Index b, Index n) { return kPage(table, b, n) - 1; });
  }

  // By the extents of each reading, which are made once.
  void add_misindexings(const char* name, Read largest, Extents (*extents_of)(Read),
                        Index (*slot_for)(Read, const Misindexing&, const Extents&, Index b, Index n)) {
    const auto all = std::make_shared<std::map<const SlotReading*, Extents>>();
    for (const Misindexing& each : misindexings(extents_of(largest))) {
      list.emplace_back(Statement("differs"_id, name, Statement("indexed-wrongly"_id, each.how)),
                        [=](Read reading, Index b, Index n) {
                          if (!all->contains(&reading)) all->emplace(&reading, extents_of(reading));
                          return slot_for(reading, each, all->at(&reading), b, n);
                        });
    }
  }

  void add_other_entries(Read largest) {
    using Count = Index (*)(Index keys, Index size);
    for (const auto& [name, count] : std::initializer_list<std::pair<const char*, Count>>{
             {"kv_len / page_size, rounded down", [](Index keys, Index size) { return keys / size; }},
             {"kv_len / page_size + 1", [](Index keys, Index size) { return keys / size + 1; }},
             {"kv_len", [](Index keys, Index) { return keys; }},
             {"1", [](Index, Index) { return Index{1}; }},
             {"0", [](Index, Index) { return Index{0}; }}}) {
      list.emplace_back(Statement("page-list-starts"_id, name),
                        [pages = count](Read reading, Index b, Index n) {
                          const Index size = reading.c.page_size;
                          Index entry = n / size;
                          for (Index earlier = 0; earlier < b; ++earlier)
                            entry += pages(reading.problem.kv_len(earlier), size);
                          for (const std::vector<Index>& own : reading.stored.pool().table) {
                            if (entry < std::ssize(own)) return own[entry] * size + n % size;
                            entry -= std::ssize(own);
                          }
                          return Index{-1};
                        });
    }
    list.emplace_back("table-read-as-int64"_id, [](Read reading, Index b, Index n) {
      const Index size = reading.c.page_size;
      return slot_at(reading, 2 * (b * table_width(reading) + n / size), n % size, true);
    });
    list.emplace_back("entries-from-window"_id, [](Read reading, Index b, Index n) {
      const Index size = reading.c.page_size, freed = keys_in_reach(reading.problem, b, 0).first / size;
      return slot_at(reading, b * table_width(reading) + n / size - freed, n % size);
    });
    add_misindexings(
        "page_table", largest,
        [](Read reading) {
          Extents entries(reading.c, {Dim::kBatch, Dim::kNone, Dim::kNone, Dim::kNone},
                          {reading.c.batch, 1, 1, table_width(reading)});
          entries.axes = {"row", "", "", "column"};
          return entries;
        },
        [](Read reading, const Misindexing& each, const Extents& entries, Index b, Index n) {
          return slot_at(reading, each.offset(entries, {{b, 0, 0, n / reading.c.page_size}}),
                         n % reading.c.page_size);
        });
  }

  void add_other_sizes() {
    const auto add = [&](const Statement& what, Index other,
                         std::pair<Index, Index> (*place)(Index n, Index size, Index other)) {
      // An entry past the sequence's own may be held back to its last one, or to the table's.
      for (const int limit : {0, 1, 2}) {
        list.emplace_back(what, [=](Read reading, Index b, Index n) {
          const auto [entry, slot] = place(n, reading.c.page_size, other);
          const Index width = table_width(reading),
                      end = std::array{entry + 1, std::ssize(reading.stored.pool().table[b]), width}[limit];
          return slot_at(reading, b * width + std::min(entry, end - 1), slot);
        });
      }
    };
    add("slot-is-position"_id, 0, [](Index n, Index size, Index) { return std::pair(n / size, n); });
    const Index own = first_.c.page_size;
    for (Index k = 1; k <= 256; k *= 2) {
      add({"entry-from-other-size"_id, k, own}, k,
          [](Index n, Index size, Index x) { return std::pair(n / x, n % size); });
      add({"entry-from-other-size"_id, k, own}, k,
          [](Index n, Index, Index x) { return std::pair(n / x, n % x); });
      add({"slot-from-other-size"_id, k, own}, k,
          [](Index n, Index size, Index x) { return std::pair(n / size, n % x); });
      add({"page-once-for-tile"_id, k, own}, k,
          [](Index n, Index size, Index x) { return std::pair(n / x * x / size, n % size); });
      add({"page-once-for-tile"_id, k, own}, k, [](Index n, Index size, Index x) {
        return std::pair(n / x * x / size, n - n / x * x / size * size);
      });
      list.emplace_back(Statement("pages-follow-first-of-tile"_id, k), [=](Read reading, Index b, Index n) {
        const Index size = reading.c.page_size, first = n / k * k;
        const Index slot = slot_at(reading, b * table_width(reading) + first / size, first % size);
        return slot < 0 ? slot : slot + n - first;
      });
      add({"slot-within-tile"_id, k}, k,
          [](Index n, Index size, Index x) { return std::pair(n / size, n % size % x); });
      add({"slot-within-tile"_id, k}, k,
          [](Index n, Index size, Index x) { return std::pair(n / size, n % x % size); });
    }
    for (const Index step : {-1, 1}) {
      add({"entry-of-neighbour"_id, step < 0 ? "before" : "after"}, step,
          [](Index n, Index size, Index x) { return std::pair(std::max<Index>(0, n + x) / size, n % size); });
    }

    add("slot-by-bit-mask"_id, 0,
        [](Index n, Index size, Index) { return std::pair(n / size, n & (size - 1)); });
    for (const auto round :
         {+[](uint64_t x) { return std::bit_floor(x); }, +[](uint64_t x) { return std::bit_ceil(x); }}) {
      list.emplace_back("entry-by-shift"_id, [=](Read reading, Index b, Index n) {
        const Index size = reading.c.page_size;
        return slot_at(reading, b * table_width(reading) + n / static_cast<Index>(round(size)), n % size);
      });
    }
  }

  void add_other_keys(Read largest) {
    add_misindexings(
        "cache", largest,
        [](Read reading) {
          return Extents(reading.c, {Dim::kBatch, Dim::kNone, Dim::kNone, Dim::kKeys},
                         {reading.c.batch, 1, 1, reading.c.kv_len});
        },
        [](Read reading, const Misindexing& each, const Extents& keys, Index b, Index n) {
          const Index size = reading.c.page_size, width = table_width(reading);
          const Index key = each.offset(keys, {{b, 0, 0, n}}) - b * reading.c.kv_len;
          return key < 0 || key >= width * size ? -1 : slot_at(reading, b * width + key / size, key % size);
        });
  }

  Read first_;
};

// The width differs from one table to the next.
Statement other_table_width(const Readings& readings) {
  Statement found;
  for (Read reading : readings) {
    const Index width = table_width(reading), size = reading.c.page_size;
    Outcome best = Outcome::kFail;
    for (Index other = 0; other <= 2 * width + 8 && best != Outcome::kPass; ++other) {
      const Outcome fit = looks_up(
          [=](Read each, Index b, Index n) { return slot_at(each, b * other + n / size, n % size, true); },
          reading);
      if (fit != Outcome::kFail) best = fit;
      if (fit == Outcome::kPass && !found) found = {"table-width"_id, other, width};
    }
    if (best == Outcome::kFail) return {};
  }
  return found;
}

}  // namespace

Index table_width(Read reading) { return reading.with_width("page_table").second; }

Index slot_at(Read reading, Index entry, Index place, bool follows_unused) {
  const auto [ids, width] = reading.with_width("page_table");
  if (entry < 0 || entry >= reading.c.batch * width) return -1;
  if (!follows_unused && entry % width >= std::ssize(reading.stored.pool().table[entry / width])) return -1;
  const std::vector<Index>& pool = reading.stored.pool().ids;
  const auto page = std::ranges::find(pool, ids[entry]);
  return page != pool.end() ? (page - pool.begin()) * reading.c.page_size + place : -1;
}

Statement other_lookup(const Readings& readings) {
  for (const auto& [what, lookup] : Lookups(readings).list) {
    bool is_shown = false;
    // Each misindexing has its own form that wraps.
    const bool may_wrap = !what.is("differs"_id);
    const bool agrees = std::ranges::all_of(readings, [&, &slot_for = lookup](Read reading) {
      const Outcome fit = looks_up(slot_for, reading, may_wrap);
      // On a page or two, any other lookup fits.
      is_shown =
          is_shown || (fit == Outcome::kPass && reading.c.batch * reading.c.kv_len > 2 * reading.c.page_size);
      return fit != Outcome::kFail;
    });
    if (agrees && is_shown) return what;
  }
  return readings.front().c.key_indices ? Statement() : other_table_width(readings);
}

}  // namespace attncheck
