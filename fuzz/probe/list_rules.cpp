// How the slots that a kernel used follow from the queries' lists of keys.
#include "fuzz/probe/quantities.hpp"
#include "fuzz/probe/slot_rules.hpp"

namespace attncheck {
namespace {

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

}  // namespace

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
                              "position",
                              "start_of_first_tile_of_minus_ones(16)",
                              "start_of_first_tile_of_minus_ones(32)",
                              "start_of_first_tile_of_minus_ones(64)"};
  // What an entry holds is compared with the number of keys at most.
  std::array<Unit, kNames.size()> units{};
  std::ranges::transform(kNames, units.begin(), [](std::string_view name) {
    return name.starts_with("list") ? Unit::kPages : name.ends_with("kv_len") ? Unit::kAny : Unit::kTokens;
  });
  std::vector<std::array<Index, kNames.size()>> entries;
  std::vector<Measurement> measurements;
  bool at_minus_one = true, at_end = true, keeps_some = false;
  for (size_t piece = 0; piece < readings.size(); ++piece) {
    Read reading = readings[piece];
    const auto [lists, width] = reading.with_width("key_indices");
    for (const SlotRow& row : reading.rows) {
      const std::span list(lists + token_of(reading, row) * width, static_cast<size_t>(width));
      const SlotSet used = by_page_id(reading, row.used);
      const Index first_none = std::ranges::find(list, -1) - list.begin();
      const auto first_empty = [&](Index tile) {
        Index start = 0;
        while (start < width && std::ranges::max(list.subspan(start, std::min(tile, width - start))) >= 0)
          start += tile;
        return start;
      };
      const std::array empty{first_empty(16), first_empty(32), first_empty(64)};
      bool has_lost = false;
      for (Index n = 0; n < width; ++n) {
        // An entry of -1 that is not masked may be read as slot 0.
        if (list[n] < 0 || (list[n] == 0 && !only_misses(reading, row))) continue;
        const bool is_lost = !used.contains(list[n]);
        at_minus_one = at_minus_one && is_lost == (n > first_none);
        at_end = at_end && (is_lost || !has_lost);
        has_lost = has_lost || is_lost;
        keeps_some = keeps_some || (is_lost && !used.empty());
        entries.push_back({n, width, width - std::ranges::count(list, -1), first_none, row.i,
                           reading.problem.kv_len(row.b), reading.problem.q_len(row.b), list[n],
                           list[n / 16 * 16], list[n / 32 * 32], list[n / 64 * 64], list[n % 16],
                           list[n % 32], list[n % 64], reading.stored.max_kv_len(),
                           reading.problem.kv_len(row.b) - reading.problem.q_len(row.b) + row.i, empty[0],
                           empty[1], empty[2]});
        measurements.push_back({piece, is_lost ? 1.0 : 0.0, 0, 0});
      }
    }
  }
  if (at_minus_one) return "list-ends-at-minus-one"_id;
  const Statements clauses = condition_for(columns_of(entries, kNames, units), measurements);
  return !clauses.empty()       ? Statement("list-entries-left-out"_id, clauses)
         : at_end && keeps_some ? "list-cut-short"_id
                                : Statement();
}

bool has_full_list(Read reading, const SlotRow& row) {
  const auto [lists, width] = reading.with_width("key_indices");
  const int32_t* const list = lists + token_of(reading, row) * width;
  return std::count(list, list + width, -1) == 0;
}

bool runs_into_next_lists(const Readings& readings) {
  const auto fits = [](Read reading, Index tile) {
    const OperandValues all =
        std::ranges::find(reading.stored.tensors(), std::string_view("key_indices"), &StoredTensor::name)
            ->values;
    const std::span entries(static_cast<const int32_t*>(all.data),
                            static_cast<size_t>(element_count(all.shape)));
    return std::ranges::all_of(reading.rows, [&](const SlotRow& row) {
      const std::span rest = entries.subspan(token_of(reading, row) * all.shape[3]);
      const std::span read = rest.first(std::min(round_up(all.shape[3], tile), std::ssize(rest)));
      SlotSet named(read.begin(), read.end());
      named.erase(-1);
      return named == by_page_id(reading, row.used);
    });
  };
  return std::ranges::any_of(std::array{8, 16, 32, 64, 128}, [&](Index tile) {
    return std::ranges::all_of(readings, [&](Read reading) { return fits(reading, tile); });
  });
}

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

}  // namespace attncheck
