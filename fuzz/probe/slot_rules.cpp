// How the slots that a kernel used follow from the right ones.
#include "fuzz/probe/slot_rules.hpp"
#include "fuzz/probe/effects.hpp"
#include "fuzz/probe/hypotheses.hpp"
#include "fuzz/probe/quantities.hpp"
#include "fuzz/probe/regions.hpp"
#include "fuzz/probe/slot_reading.hpp"
#include "reference/masks.hpp"

namespace attncheck {
namespace {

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

// The queries that have another sequence's keys and none of their own, if those are all the wrong ones.
Statement other_sequence(const Readings& readings) {
  std::set<bool> are_earlier;
  const bool have_others = in_each_wrong_row(readings, [&](Read reading, const SlotRow& row) {
    for (Index b = 0; b < reading.c.batch && !row.used.empty(); ++b) {
      if (b == row.b || !std::ranges::all_of(row.used, [&](Index slot) { return reading.owns(b, slot); }))
        continue;
      are_earlier.insert(b < row.b);
      return true;
    }
    return row.used.empty();
  });
  if (!have_others || are_earlier.size() != 1) return {};
  std::vector<Marks> marks;
  for (Read reading : readings) {
    const Shape shape = reading.problem.lse_shape();
    Tensor<Mark>& own =
        marks.emplace_back(Marks{{reading.c, kForEachQuery, shape}, Tensor<Mark>(shape)}).marks;
    for (const SlotRow& row : reading.rows)
      own(row.b, row.h, row.i, 0) = row.used != row.wanted ? Mark::kWrong : Mark::kRight;
  }
  const Statement what{"takes-other-sequence"_id, *are_earlier.begin() ? "an earlier" : "a later"},
      region = region_of(marks);
  const Statement read = region ? in_region(region, what) : what;
  return *are_earlier.begin() && (!region || mentions(region, "under-earlier-tile"_id))
             ? Statement("together"_id,
                         Statements{{"either"_id, read}, {"or"_id, Statement("stored-over-next"_id)}})
             : read;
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
  if (Statement other = start || first.is("differs"_id) ? Statement() : other_sequence(readings))
    return other;
  Statements lines{start ? start : "reads-other-sequence"_id, first,
                   start || first ? Statement() : packed_end(readings, true)};
  std::erase(lines, Statement());
  return lines.size() == 1 ? lines[0] : Statement("together"_id, lines);
}

// Whether each query uses its sequence's slots in order, but up to another length.
Statement other_paged_length(const Readings& readings) {
  std::vector<Quantity> lengths;
  for (Read reading : readings) {
    const Index size = reading.c.page_size;
    Quantity& length = lengths.emplace_back(reading.c, Dims{Dim::kBatch, Dim::kNone, Dim::kNone, Dim::kNone},
                                            Tensor<double>({reading.c.batch, 1, 1, 1}));
    length.unit = Unit::kTokens;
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

// On a full page, any order of the slots reads as right.
bool has_right_partial_page(Read reading) {
  return std::ranges::any_of(reading.rows, [&](const SlotRow& row) {
    return row.used == row.wanted && row.repeated.empty() && std::ssize(row.used) % reading.c.page_size > 2;
  });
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
  if (all_share([](Index slot, Index size) { return slot / size; })) {
    return std::ranges::any_of(readings, has_right_partial_page)
               ? Statement("together"_id, Statements{"wrong-place-on-page"_id, "slots-from-later-start"_id})
               : "wrong-place-on-page"_id;
  }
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
    return in_some_wrong_row(readings, has_full_list) ? "list-padding-is-a-slot"_id
                                                      : "minus-one-is-a-slot"_id;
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
  if (c.key_indices && runs_into_next_lists(readings)) return "list-runs-on"_id;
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
