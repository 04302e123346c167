// The fields of a Case by name: one table for case files, --where, printing, shrinking and coverage.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "fuzz/case/case.hpp"

namespace attncheck {

// Monostate is JSON's null: the option is off.
using FieldValue = std::variant<std::monostate, bool, Index, double, std::string>;

struct Field {
  enum class Kind : uint8_t { kFlag, kInteger, kNumber, kChoice };

  // Sizes, one for each batch row, that a case may list in place of a choice's recipe for them.
  struct List {
    std::vector<Index> Case::*entries;         // empty under the recipe
    Index Case::*most;                         // the least is 0
    std::vector<Index> (*drawn)(const Case&);  // what the recipe gives
    void (*name_recipe)(Case&);                // sets the choice that comes nearest, which conditions see
  };

  // The same for a table, with a row of page ids for each batch row.
  struct Table {
    PageTable Case::*rows;
    std::vector<Index> (*widths)(const Case&);
    PageTable (*drawn)(const Case&);  // or the rows, fitted to those widths
    void (*name_recipe)(Case&);
  };

  std::string_view name;
  Kind kind = Kind::kFlag;
  bool nullable = false;
  Index least = 0, most = 0;              // of an integer
  std::vector<std::string_view> choices;  // simplest first
  std::vector<Op> only_for;               // empty for all
  bool always_written = false;
  std::optional<List> list;
  std::optional<Table> table;

  std::function<FieldValue(const Case&)> get;
  std::function<void(Case&, const FieldValue&)> assign;  // of a value that `checked` returned
  // The default, which may follow fields that come earlier in the table.
  std::function<FieldValue(const Case&)> fallback;
  // Whether the field has any effect, given the other fields.
  std::function<bool(const Case&)> condition;

  bool applies_to(Op op) const {
    return only_for.empty() || std::ranges::find(only_for, op) != only_for.end();
  }
  bool matters(const Case& c) const { return applies_to(c.op) && (!condition || condition(c)); }
  bool is_default(const Case& c) const { return get(c) == fallback(c); }
  bool is_listed(const Case& c) const { return list && !(c.*list->entries).empty(); }
  bool has_rows(const Case& c) const { return table && !(c.*table->rows).empty(); }
  // Whether it says how a side tensor is drawn, or that there is none.
  bool fills_a_tensor() const {
    return kind == Kind::kChoice && choices[0] == "none" && !name.ends_with("_axes");
  }

  // The value in this field's own form. Throws BadInput if the field cannot hold it.
  FieldValue checked(const FieldValue& value) const;
};

std::span<const Field> case_fields();

// Throws BadInput, with the nearest name, if there is no such field.
const Field& field_named(std::string_view name);

// A list for other sizes: its last entry repeats, and none exceeds `most`.
std::vector<Index> fitted(std::vector<Index> entries, Index count, Index most);

// The same problem, with each field that has no effect set to its default, and each list fitted to the sizes.
Case canonical(Case c);

// `c` with one field changed. Fields that held their default keep following it.
Case with_field(const Case& c, const Field& field, const FieldValue& value);

// The same case, with its lengths and its table as lists in place of their recipes.
Case spelled_out(Case c);

std::string to_text(const FieldValue& value);

// "attention bf16 q_len=1 kv_len=3 head_dim=8 mesh=2": the main sizes and all that is not a default.
std::string describe(const Case& c);

}  // namespace attncheck
