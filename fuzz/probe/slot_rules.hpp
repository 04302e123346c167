// What the rules for the slots that a kernel used have in common.
#pragma once

#include "fuzz/probe/formulas.hpp"
#include "fuzz/probe/slot_reading.hpp"

namespace attncheck {

using Readings = std::deque<SlotReading>;
using Read = const SlotReading&;

inline bool only_misses(Read /*reading*/, const SlotRow& row) {
  return row.extra().empty() && row.repeated.empty();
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

Index table_width(Read reading);
// By an offset into the whole table. A kernel may follow an unused entry, or guard against it.
Index slot_at(Read reading, Index entry, Index place, bool follows_unused = false);
Statement other_lookup(const Readings& readings);
// Reads more cases back, and may throw CutShort.
Statement lookup_formula(Runner& runner, const Readings& readings);

// The rule for the entries of a query's list of keys that are left out.
Statement unused_list_entries(const Readings& readings);
// Whether the query's list has no -1.
bool has_full_list(Read reading, const SlotRow& row);
// Whether the slots that are used besides are the first entries after each query's own list.
bool runs_into_next_lists(const Readings& readings);
// The query whose list of keys each one uses.
Statement other_lists(const Readings& readings);
// The wrong index under which the lists, as one tensor, give the slots that were used.
Statement misindexed_lists(const Readings& readings);

}  // namespace attncheck
