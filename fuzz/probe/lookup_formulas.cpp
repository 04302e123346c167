// The entry of the page table and the slot on its page that each key is read from, as formulas.
#include "fuzz/probe/causal_reading.hpp"
#include "fuzz/probe/slot_rules.hpp"

namespace attncheck {
namespace {

constexpr std::array kLookupNames{
    "key",    "page_size",   "batch",   "(key / page_size)", "(key % page_size)", "own_pages",
    "kv_len", "table_width", "kv_head", "kv_heads",          "group_size"};
using LookupRow = std::array<Index, kLookupNames.size()>;

class LookupReadings {
 public:
  // Returns false if the weights are not those of one slot for each key.
  bool add(Read reading) {
    const Case& c = reading.c;
    for (const Index h : std::set<Index>{0, c.heads - 1}) {
      const auto keys = occupants(reading.problem, reading.weights, h);
      if (!keys) return false;
      for (const Occupant& key : *keys) {
        if (key.column >= 0) add(reading, h, key);
      }
    }
    ++pieces_;
    return true;
  }

  Statement rule() const {
    using enum Unit;
    const std::vector<Variable> variables =
        columns_of(rows_, kLookupNames,
                   {kTokens, kTokens, kSequences, kPages, kTokens, kAny, kTokens, kAny, kAny, kAny, kAny});
    Statements parts;
    for (const auto& [name, measurements] : {std::pair{"table's row", &table_rows_},
                                             {"table's column", &columns_},
                                             {"slot on the page", &slots_}}) {
      if (std::ranges::none_of(*measurements, &Measurement::is_wrong)) continue;
      const Statement formula = formula_for(variables, *measurements, Numbers::kWhole);
      if (!formula) return {};
      parts.emplace_back("index-given-by"_id, name, formula);
    }
    return parts.empty() ? Statement() : Statement("looked-up-wrongly"_id, parts);
  }

 private:
  void add(Read reading, Index h, const Occupant& key) {
    const Case& c = reading.c;
    const PageTable& table = reading.stored.pool().table;
    const Index size = c.page_size, group = c.heads / c.kv_heads, n = key.position, entry = n / size;
    rows_.push_back({n, size, key.b, entry, n % size, std::ssize(table[key.b]), reading.problem.kv_len(key.b),
                     table_width(reading), h / group, c.kv_heads, group});
    const auto measured = [&](Index right, Index used) {
      return Measurement{pieces_, static_cast<double>(right), static_cast<double>(used) - 0.25,
                         static_cast<double>(used) + 0.25};
    };
    slots_.push_back(measured(n % size, key.column % size));
    // A page of no sequence tells nothing of the entry that named it.
    table_rows_.push_back({pieces_, static_cast<double>(key.b), -kInfinity, kInfinity});
    columns_.push_back({pieces_, static_cast<double>(entry), -kInfinity, kInfinity});
    for (Index step = c.batch - 1; step >= 0; --step) {
      const Index b = (key.b + step) % c.batch,
                  column = std::ranges::find(table[b], key.column / size) - table[b].begin();
      if (column < std::ssize(table[b]))
        std::tie(table_rows_.back(), columns_.back()) =
            std::pair(measured(key.b, b), measured(entry, column));
    }
  }

  std::vector<LookupRow> rows_;
  std::vector<Measurement> table_rows_, columns_, slots_;
  size_t pieces_ = 0;
};

}  // namespace

Statement lookup_formula(Runner& runner, const Readings& readings) {
  constexpr size_t kMostReadings = 16;
  LookupReadings lookups;
  for (size_t n = 0; n < std::min(readings.size(), runner.declaration().compiles() ? 3 : kMostReadings);
       ++n) {
    const std::optional<AttentionEvidence> causal = under_causal_mask(runner, readings[n].c);
    if (!causal) continue;
    const SlotReading reading(runner, *causal);
    if (!reading.weights.empty() && !lookups.add(reading)) return {};
  }
  return lookups.rule();
}

}  // namespace attncheck
