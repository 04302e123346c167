// How the slots that a kernel used follow from the right ones.
#include "fuzz/probe/hypotheses.hpp"
#include "fuzz/probe/quantities.hpp"
#include "fuzz/probe/slot_reading.hpp"
#include "reference/masks.hpp"

namespace attncheck {
namespace {

using Readings = std::deque<SlotReading>;
using Read = const SlotReading&;
using RowRule = std::function<bool(Read, const SlotRow&)>;
using SlotTest = bool (*)(Read, Index b, Index slot);

bool in_each_wrong_row(const Readings& readings, const RowRule& holds) {
  return std::ranges::all_of(readings, [&](Read reading) {
    return std::ranges::all_of(reading.wrong, [&](const SlotRow& row) { return holds(reading, row); });
  });
}

bool in_some_wrong_row(const Readings& readings, const RowRule& holds) {
  return !in_each_wrong_row(readings, std::not_fn(holds));
}

// No slot is missing, and those that are used besides are all such.
bool also_reads(const Readings& readings, SlotTest is_such) {
  return in_each_wrong_row(readings, [=](Read reading, const SlotRow& row) {
    return row.missing().empty() &&
           std::ranges::all_of(row.extra(), [&](Index slot) { return is_such(reading, row.b, slot); });
  });
}

bool has_foreign_slot(Read reading, const SlotRow& row) {
  return !std::ranges::all_of(row.used, [&](Index slot) { return reading.owns(row.b, slot); });
}

bool only_misses(Read /*reading*/, const SlotRow& row) { return row.extra().empty() && row.repeated.empty(); }

// The rule for the first or the last packed token of each query, if each uses a run of them.
Statement packed_end(const Readings& readings, bool last) {
  std::vector<Quantity> ends;
  for (Read reading : readings) {
    Quantity& end = ends.emplace_back(reading.c, kForEachQuery, Tensor<double>(reading.problem.lse_shape()));
    for (const auto& [b, h, i, wanted, used, repeated] : reading.rows) {
      if (used.empty() || wanted.empty()) continue;
      if (*used.rbegin() - *used.begin() >= std::ssize(used)) return {};
      end.right(b, h, i, 0) = static_cast<double>(last ? *wanted.rbegin() : *wanted.begin());
      // A run may go on past the tensor's end.
      if (!last || *used.rbegin() < reading.slot_count() - 1)
        end.readings.push_back(
            {{{b, h, i, 0}}, static_cast<double>(last ? *used.rbegin() : *used.begin()), 0x1p-10});
    }
  }
  return difference_rule(last ? "last-token" : "first-token", ends);
}

// Whether each sequence's packed keys are all read from some other place.
Statement wrong_start(const Readings& readings) {
  Statement found;
  const bool is_shifted = in_each_wrong_row(readings, [&](Read reading, const SlotRow& row) {
    if (row.used.empty() || row.wanted.empty()) return true;
    const Index shift = *row.used.begin() - *row.wanted.begin(),
                start = reading.stored.key_slots().of[row.b].front();
    SlotSet shifted;
    for (const Index slot : row.wanted) {
      if (slot + shift < reading.slot_count()) shifted.insert(slot + shift);
    }
    if (!found && shift != 0) found = {"wrong-key-start"_id, row.b, start + shift, start};
    const auto is_right_in_sequence = [&](const SlotRow& other) {
      return other.b == row.b && !other.used.empty() && other.used == other.wanted;
    };
    return shifted == row.used && std::ranges::none_of(reading.rows, is_right_in_sequence);
  });
  return is_shifted ? found : Statement();
}

// A block of packed queries may look its sequence up only once.
Statement sequence_by_block(const Readings& readings) {
  for (Index block = 4; block <= 128 && readings.front().c.q_storage == Storage::kPacked; block *= 2) {
    for (const bool by_last : {false, true}) {
      Index shown = 0;
      const auto agrees = [&](Read reading) {
        std::vector<Index> owners, starts;
        for (Index b = 0; b < reading.c.batch; ++b) {
          starts.push_back(std::ssize(owners));
          owners.insert(owners.end(), reading.problem.q_len(b), b);
        }
        return std::ranges::all_of(reading.rows, [&](const SlotRow& row) {
          const Index first = (starts[row.b] + row.i) / block * block;
          const Index b = owners[by_last ? std::min(first + block, std::ssize(owners)) - 1 : first];
          shown += b != row.b && !row.used.empty() ? 1 : 0;
          return b == row.b
                     ? row.used == row.wanted
                     : std::ranges::all_of(row.used, [&](Index slot) { return reading.owns(b, slot); });
        });
      };
      if (std::ranges::all_of(readings, agrees) && shown >= kSeveralRows)
        return {"keys-of-block-start"_id, block, by_last ? "ends" : "starts"};
    }
  }
  return {};
}

Statement packed_rule(const Readings& readings) {
  const SlotTest is_spare = [](Read reading, Index, Index slot) {
    for (Index b = 0; b < reading.c.batch; ++b) {
      if (reading.owns(b, slot)) return false;
    }
    return true;
  };
  if (also_reads(readings, is_spare)) return "reads-spare-tokens"_id;
  if (!in_some_wrong_row(readings, has_foreign_slot)) return {};
  const Statement start = wrong_start(readings);
  const Statement first = packed_end(readings, false);
  Statements lines{start ? start : "reads-other-sequence"_id, first,
                   start || first ? Statement() : packed_end(readings, true)};
  std::erase(lines, Statement());
  return lines.size() == 1 ? lines[0] : Statement("together"_id, lines);
}

// The slot that key n of sequence b is read from, or -1 where there is no such, and the kernel may use any.
using Lookup = std::function<Index(Read, Index b, Index n)>;

Index table_width(Read reading) { return reading.with_width("page_table").second; }

// By an offset into the whole table. A kernel may follow an unused entry, or guard against it.
Index slot_at(Read reading, Index entry, Index place, bool follows_unused = false) {
  const auto [ids, width] = reading.with_width("page_table");
  if (entry < 0 || entry >= reading.c.batch * width) return -1;
  if (!follows_unused && entry % width >= std::ssize(reading.stored.pool().table[entry / width])) return -1;
  const std::vector<Index>& pool = reading.stored.pool().ids;
  const auto page = std::ranges::find(pool, ids[entry]);
  return page != pool.end() ? (page - pool.begin()) * reading.c.page_size + place : -1;
}

Outcome looks_up(const Lookup& slot_for, Read reading) {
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
    return std::ssize(row.used) <= std::ssize(slots) + outside &&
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
    add_other_entries(
        *std::ranges::max_element(readings, {}, [](Read each) { return each.c.batch * table_width(each); }));
    add_other_sizes();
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
             {"1", [](Index, Index) { return Index{1}; }}}) {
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
      add({"slot-within-tile"_id, k}, k,
          [](Index n, Index size, Index x) { return std::pair(n / size, n % size % x); });
      add({"slot-within-tile"_id, k}, k,
          [](Index n, Index size, Index x) { return std::pair(n / size, n % x % size); });
    }
    for (const Index step : {-1, 1}) {
      add({"entry-of-neighbour"_id, step < 0 ? "before" : "after"}, step,
          [](Index n, Index size, Index x) { return std::pair(std::max<Index>(0, n + x) / size, n % size); });
    }
    add("slot-is-position"_id, 0, [](Index n, Index size, Index) { return std::pair(n / size, n); });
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

Statement other_lookup(const Readings& readings) {
  for (const auto& [what, lookup] : Lookups(readings).list) {
    bool is_shown = false;
    const bool agrees = std::ranges::all_of(readings, [&, &slot_for = lookup](Read reading) {
      const Outcome fit = looks_up(slot_for, reading);
      // On a page or two, any other lookup fits.
      is_shown =
          is_shown || (fit == Outcome::kPass && reading.c.batch * reading.c.kv_len > 2 * reading.c.page_size);
      return fit != Outcome::kFail;
    });
    if (agrees && is_shown) return what;
  }
  return readings.front().c.key_indices ? Statement() : other_table_width(readings);
}

template <size_t kCount>
std::vector<Variable> columns_of(const std::vector<std::array<Index, kCount>>& table,
                                 const std::array<const char*, kCount>& names,
                                 const std::array<Unit, kCount>& units = {}) {
  std::vector<Variable> variables;
  variables.reserve(kCount);
  for (size_t which = 0; which < kCount; ++which)
    variables.push_back({{"value"_id, names[which]},
                         [&table, which](size_t n) { return static_cast<double>(table[n][which]); },
                         units[which],
                         std::string_view(names[which]) == "page_size"});
  return variables;
}

// The row of key_indices that a query has.
Index token_of(Read reading, const SlotRow& row) {
  Index token = row.i;
  for (Index b = 0; b < row.b; ++b)
    token += reading.c.q_storage == Storage::kPacked ? reading.problem.q_len(b) : reading.c.q_len;
  return token;
}

// As key_indices names them.
SlotSet by_page_id(Read reading, const SlotSet& slots) {
  SlotSet named;
  for (const Index slot : slots)
    named.insert(reading.id_of(slot) * reading.c.page_size + slot % reading.c.page_size);
  return named;
}

// The rule for the entries of a query's list of keys that are left out.
Statement unused_list_entries(const Readings& readings) {
  constexpr std::array kNames{"entry",
                              "top_k",
                              "real_entries",
                              "first_minus_one",
                              "query",
                              "kv_len",
                              "q_len",
                              "list[entry]",
                              "list[round_down(entry, 16)]",
                              "list[round_down(entry, 32)]",
                              "list[round_down(entry, 64)]",
                              "list[entry % 16]",
                              "list[entry % 32]",
                              "list[entry % 64]",
                              "max_kv_len",
                              "position"};
  std::vector<std::array<Index, kNames.size()>> entries;
  std::vector<Measurement> measurements;
  bool at_minus_one = true, at_end = true;
  for (size_t piece = 0; piece < readings.size(); ++piece) {
    Read reading = readings[piece];
    const auto [lists, width] = reading.with_width("key_indices");
    for (const SlotRow& row : reading.rows) {
      const std::span list(lists + token_of(reading, row) * width, static_cast<size_t>(width));
      const SlotSet used = by_page_id(reading, row.used);
      const Index first_none = std::ranges::find(list, -1) - list.begin();
      bool has_lost = false;
      for (Index n = 0; n < width; ++n) {
        // An entry of -1 that is not masked may be read as slot 0.
        if (list[n] < 0 || (list[n] == 0 && !only_misses(reading, row))) continue;
        const bool is_lost = !used.contains(list[n]);
        at_minus_one = at_minus_one && is_lost == (n > first_none);
        at_end = at_end && (is_lost || !has_lost);
        has_lost = has_lost || is_lost;
        entries.push_back({n, width, width - std::ranges::count(list, -1), first_none, row.i,
                           reading.problem.kv_len(row.b), reading.problem.q_len(row.b), list[n],
                           list[n / 16 * 16], list[n / 32 * 32], list[n / 64 * 64], list[n % 16],
                           list[n % 32], list[n % 64], reading.stored.max_kv_len(),
                           reading.problem.kv_len(row.b) - reading.problem.q_len(row.b) + row.i});
        measurements.push_back({piece, is_lost ? 1.0 : 0.0, 0, 0});
      }
    }
  }
  if (at_minus_one) return "list-ends-at-minus-one"_id;
  const Statements clauses = condition_for(columns_of(entries, kNames), measurements);
  return !clauses.empty() ? Statement("list-entries-left-out"_id, clauses)
         : at_end         ? "list-cut-short"_id
                          : Statement();
}

// Whether each query uses its sequence's slots in order, but up to another length.
Statement other_paged_length(const Readings& readings) {
  std::vector<Quantity> lengths;
  for (Read reading : readings) {
    const Index size = reading.c.page_size;
    Quantity& length = lengths.emplace_back(reading.c, Dims{Dim::kBatch, Dim::kNone, Dim::kNone, Dim::kNone},
                                            Tensor<double>({reading.c.batch, 1, 1, 1}));
    for (const SlotRow& row : reading.rows) {
      const Index own = reading.problem.kv_len(row.b), count = std::ssize(row.used);
      if (std::ssize(row.wanted) != own || !row.repeated.empty()) return {};
      for (Index n = 0; n < count; ++n) {
        if (!row.used.contains(slot_at(reading, row.b * table_width(reading) + n / size, n % size, true)))
          return {};
      }
      length.right(row.b, 0, 0, 0) = static_cast<double>(own);
      if (row.h + row.i == 0)
        length.readings.push_back({{{row.b, 0, 0, 0}}, static_cast<double>(count), 0x1p-10});
    }
  }
  const bool keeps_pages = in_each_wrong_row(readings, [](Read reading, const SlotRow& row) {
    return ceil_div(std::ssize(row.used), reading.c.page_size) ==
           ceil_div(std::ssize(row.wanted), reading.c.page_size);
  });
  std::vector<Quantity> tails = lengths;
  for (Quantity& tail : tails) {
    const auto before = [&](Index b) {
      return std::max(0.0,
                      std::ceil(tail.right(b, 0, 0, 0) / static_cast<double>(tail.extent.c.page_size)) - 1) *
             static_cast<double>(tail.extent.c.page_size);
    };
    for (Reading& reading : tail.readings) reading.used -= before(reading.of.at[0]);
    tail.right = tabulated(tail.right.shape(),
                           [&](const Shape& at) { return tail.right(at[0], 0, 0, 0) - before(at[0]); });
  }
  if (Statement tail = difference_rule("key-count-of-sequence", lengths)
                           ? Statement()
                           : plain_rule("last-page-keys", tails))
    return tail;
  const Statement rule = difference("key-count-of-sequence", lengths);
  return rule && keeps_pages ? Statement("together"_id, Statements{"last-page-length"_id, rule}) : rule;
}

// Whether all that is missing lies on page 0, or in its first slot.
Statement lost_page_zero(const Readings& readings) {
  const auto misses_only = [&](bool first_slot) {
    return in_each_wrong_row(readings, [=](Read reading, const SlotRow& row) {
      return std::ranges::all_of(row.wanted, [&](Index slot) {
        return row.used.contains(slot) !=
               (reading.id_of(slot) == 0 && (!first_slot || slot % reading.c.page_size == 0));
      });
    });
  };
  // At either end of a sequence, a mask could hide that page.
  const auto has_it_inside = [](Read reading, const SlotRow& row) {
    const std::vector<Index>& own = reading.stored.pool().table[row.b];
    return !row.used.empty() && !own.empty() && own.front() != 0 && own.back() != 0;
  };
  if (!in_some_wrong_row(readings, has_it_inside)) return {};
  return misses_only(false) ? "page-zero-unread"_id : misses_only(true) ? "slot-zero-unread"_id : Statement();
}

// The query whose list of keys each one uses.
Statement other_lists(const Readings& readings) {
  std::vector<Quantity> lists;
  for (Read reading : readings) {
    const Case& c = reading.c;
    Quantity& whose = lists.emplace_back(
        offset_quantity(c, {Dim::kBatch, Dim::kNone, Dim::kQueries, Dim::kNone}, {c.batch, 1, c.q_len, 1}));
    for (const SlotRow& row : reading.rows) {
      const auto has_them = [&](const SlotRow& other) {
        return other.h == row.h && other.wanted == row.used;
      };
      const SlotRow* const found =
          has_them(row) ? &row : std::to_address(std::ranges::find_if(reading.rows, has_them));
      if (row.used.size() > 2)
        whose.readings.push_back({{{row.b, 0, row.i, 0}},
                                  found == reading.rows.data() + reading.rows.size()
                                      ? -1.0
                                      : static_cast<double>(found->b * c.q_len + found->i),
                                  0});
    }
  }
  // Some wrong rows equal another's by chance.
  Index named = 0, others = 0;
  for (const Quantity& whose : lists) {
    for (const Reading& each : whose.readings) {
      if (each.used != static_cast<double>(whose.extent.offset_of(each.of.at)))
        ++(each.used >= 0 ? named : others);
    }
  }
  return named > 2 * others ? difference_of_offsets("key_indices", lists) : Statement();
}

// The wrong index under which the lists, as one tensor, give the slots that were used.
Statement misindexed_lists(const Readings& readings) {
  const auto extents_of = [](Read reading) {
    const Shape stored =
        std::ranges::find(reading.stored.tensors(), std::string_view("key_indices"), &StoredTensor::name)
            ->values.shape;
    Extents lists(reading.c, {Dim::kNone, Dim::kNone, Dim::kNone, Dim::kNone},
                  {1, 1, element_count(stored) / stored[3], stored[3]});
    lists.axes = {"", "", "row", "column"};
    return lists;
  };
  for (const Misindexing& each : misindexings(extents_of(*std::ranges::max_element(
           readings, {}, [](Read one) { return one.rows.size() * one.c.top_k; })))) {
    const auto agrees = [&](Read reading) {
      const Extents extent = extents_of(reading);
      const int32_t* const lists = reading.with_width("key_indices").first;
      return std::ranges::all_of(reading.rows, [&](const SlotRow& row) {
        SlotSet named;
        for (Index n = 0; n < extent.shape[3]; ++n) {
          const Index at = each.offset(extent, {{0, 0, token_of(reading, row), n}});
          if (at >= 0 && at < element_count(extent.shape) && lists[at] >= 0) named.insert(lists[at]);
        }
        return named == by_page_id(reading, row.used);
      });
    };
    if (readings.size() > 2 && std::ranges::all_of(readings, agrees))
      return {"differs"_id, "key_indices", Statement("indexed-wrongly"_id, each.how)};
  }
  return {};
}

// The rule for the keys that are not read from their own slots.
Statement misread_keys(const Readings& readings) {
  using enum Unit;
  constexpr std::array kNames{"key", "slot", "entry", "page_id", "page_size", "kv_len", "batch", "pages"};
  std::vector<std::array<Index, kNames.size()>> keys;
  std::vector<Measurement> measurements;
  for (size_t piece = 0; piece < readings.size(); ++piece) {
    Read reading = readings[piece];
    const Index size = reading.c.page_size;
    for (const SlotRow& row : reading.rows) {
      const std::vector<Index>& own = reading.stored.key_slots().of[row.b];
      // On pages of one slot, a mistake in a page's first slot is one in all.
      for (Index n = 0; n < std::ssize(own) && row.i % 8 == 0 && size > 1; ++n) {
        if (!row.wanted.contains(own[n])) continue;
        keys.push_back({n, n % size, n / size, reading.id_of(own[n]), size, std::ssize(own), row.b,
                        ceil_div(std::ssize(own), size)});
        measurements.push_back({piece, row.used.contains(own[n]) ? 0.0 : 1.0, 0, 0});
      }
    }
  }
  const Statements clauses = condition_for(
      columns_of(keys, kNames, {kTokens, kTokens, kPages, kPages, kTokens, kTokens, kSequences, kPages}),
      measurements);
  return clauses.empty() ? Statement() : Statement("keys-from-other-slots"_id, clauses);
}

SlotSet stand_ins(const SlotRow& row) { return row.extra().empty() ? row.repeated : row.extra(); }

// A page that is read in place of another.
Statement page_example(Read reading, const SlotRow& row) {
  const Index size = reading.c.page_size, batch = reading.c.batch;
  const PageTable& table = reading.stored.pool().table;
  const SlotSet missing = row.missing();
  const std::vector<Index>& own = table[row.b];
  const auto entry = std::ranges::find_if(own, [&](Index page) {
    return std::ranges::any_of(missing, [&](Index slot) { return slot / size == page; });
  });
  const auto entry_of = [&](Index slot) -> std::pair<Index, Index> {
    for (Index step = 0; step < batch; ++step) {
      const Index b = (row.b + step) % batch, n = std::ranges::find(table[b], slot / size) - table[b].begin();
      if (n < std::ssize(table[b])) return {b, n};
    }
    return {batch, 0};
  };
  const Index read = std::ranges::min(stand_ins(row), {}, entry_of);
  const auto [b, n] = entry_of(read);
  return {"page-in-place-of"_id, row.b,
          entry - own.begin(),   reading.stored.pool().ids[*entry],
          reading.id_of(read),   b < batch ? Statement("which-is-entry"_id, b, n) : Statement()};
}

// Whether the slots that stand in for the missing ones have their pages, or their places on a page.
Statement wrong_lookup(const Readings& readings) {
  const auto all_share = [&](Index (*part)(Index slot, Index size)) {
    return in_each_wrong_row(readings, [=](Read reading, const SlotRow& row) {
      SlotSet parts;
      for (const Index slot : row.missing()) parts.insert(part(slot, reading.c.page_size));
      return std::ranges::all_of(stand_ins(row),
                                 [&](Index slot) { return parts.contains(part(slot, reading.c.page_size)); });
    });
  };
  Statement example;
  in_some_wrong_row(readings, [&](Read reading, const SlotRow& row) {
    if (!stand_ins(row).empty() && !row.missing().empty()) example = page_example(reading, row);
    return static_cast<bool>(example);
  });
  if (!example || readings.front().c.key_indices) return {};
  if (all_share([](Index slot, Index size) { return slot / size; })) return "wrong-place-on-page"_id;
  return all_share([](Index slot, Index size) { return slot % size; })
             ? Statement("wrong-page"_id, Statement("example"_id, example))
             : Statement();
}

}  // namespace

Statement slot_rule(const Readings& readings) {
  const Case& c = readings.front().c;
  if (Statement block = sequence_by_block(readings)) return block;
  if (!c.is_paged()) return packed_rule(readings);
  if (c.key_indices && also_reads(readings, [](Read reading, Index, Index slot) {
        return slot == 0 || slot == reading.slot_count() - 1;
      }))
    return "minus-one-is-a-slot"_id;
  const SlotTest in_tail = [](Read reading, Index b, Index slot) {
    const std::vector<Index>& own = reading.stored.pool().table[b];
    return !own.empty() && slot / reading.c.page_size == own.back() && !reading.owns(b, slot);
  };
  if (also_reads(readings, in_tail)) return "reads-page-tail"_id;
  const auto has_keys = [](Read reading, const SlotRow& row) { return reading.problem.kv_len(row.b) > 0; };
  if (!in_some_wrong_row(readings, has_keys)) return "empty-sequence-reads"_id;
  const SlotTest is_named_later = [](Read reading, Index b, Index slot) {
    const auto [ids, width] = reading.with_width("page_table");
    return !reading.owns(b, slot) &&
           std::count(ids + b * width, ids + (b + 1) * width, reading.id_of(slot)) > 0;
  };
  if (!c.key_indices && also_reads(readings, is_named_later)) return "reads-unused-entries"_id;
  if (in_each_wrong_row(readings, only_misses)) {
    const Statement page_zero = lost_page_zero(readings);
    return page_zero || !c.key_indices ? page_zero : unused_list_entries(readings);
  }
  if (Statement lookup = other_lookup(readings)) return lookup;
  if (Statement length = c.key_indices ? Statement() : other_paged_length(readings)) return length;
  if (Statement lists = c.key_indices ? other_lists(readings) : Statement()) return lists;
  if (Statement lists = c.key_indices ? misindexed_lists(readings) : Statement()) return lists;
  const auto adds_slot_0 = [](Read, const SlotRow& row) {
    return SlotRow::without(row.extra(), {0}).empty();
  };
  if (Statement entries = c.key_indices && in_each_wrong_row(readings, adds_slot_0)
                              ? unused_list_entries(readings)
                              : Statement();
      entries.is("list-entries-left-out"_id))
    return entries;
  const bool strays = in_some_wrong_row(readings, has_foreign_slot);
  const bool is_moved =
      strays || in_each_wrong_row(readings, [](Read, const SlotRow& row) { return !row.missing().empty(); });
  Statement lookup = is_moved ? wrong_lookup(readings) : Statement();
  if (!lookup && strays) lookup = "reads-foreign-slots"_id;
  const Statement keys = is_moved && !c.key_indices ? misread_keys(readings) : Statement();
  return lookup && keys ? Statement("together"_id, Statements{lookup, keys}) : lookup ? lookup : keys;
}

}  // namespace attncheck
