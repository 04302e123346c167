#include "fuzz/case/fields.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cctype>
#include <cmath>
#include <map>

#include "fuzz/case/operation.hpp"
#include "reference/bad_input.hpp"
#include "reference/spelling.hpp"

namespace attncheck {
namespace {

// People paste names from PyTorch, JAX and NumPy.
std::string usual_spelling(std::string name) {
  for (char& letter : name) {
    letter = letter == '_' ? '-' : static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  for (const std::string_view module : {"torch.", "jnp.", "jax.numpy.", "np.", "numpy.", "ml-dtypes."}) {
    if (name.starts_with(module)) name.erase(0, module.size());
  }
  static const std::map<std::string, std::string> aliases{
      {"bfloat16", "bf16"}, {"float16", "fp16"}, {"half", "fp16"},          {"f16", "fp16"},
      {"float32", "fp32"},  {"f32", "fp32"},     {"float8-e4m3fn", "e4m3"}, {"float8-e5m2", "e5m2"}};
  const auto alias = aliases.find(name);
  return alias == aliases.end() ? name : alias->second;
}

std::optional<double> as_number(const FieldValue& value) {
  if (const auto* integer = std::get_if<Index>(&value)) return static_cast<double>(*integer);
  if (const auto* number = std::get_if<double>(&value)) return *number;
  return std::nullopt;
}

[[noreturn]] void refuse(const Field& field, std::string_view wanted, const FieldValue& value) {
  const auto* text = std::get_if<std::string>(&value);
  throw BadInput(
      fmt::format("{} must be {}, not {}", field.name, wanted, text ? in_quotes(*text) : to_text(value)));
}

void fit_list(const Field& field, Case& c) {
  std::vector<Index>& entries = c.*field.list->entries;
  if (field.is_default(c)) return entries.clear();
  entries = fitted(entries, c.batch, c.*field.list->most);
  field.list->name_recipe(c);
}

}  // namespace

FieldValue Field::checked(const FieldValue& value) const {
  if (nullable && std::holds_alternative<std::monostate>(value)) return value;
  const std::optional<double> number = as_number(value);
  switch (kind) {
    case Kind::kFlag:
      if (std::holds_alternative<bool>(value)) return value;
      refuse(*this, "true or false", value);
    case Kind::kInteger:
      if (number && *number == std::floor(*number) && *number >= static_cast<double>(least) &&
          *number <= static_cast<double>(most)) {
        return static_cast<Index>(*number);
      }
      refuse(*this, fmt::format("a whole number from {} to {}", least, most), value);
    case Kind::kNumber:
      if (number && std::abs(*number) <= largest_finite(DType::kFp32)) return *number;
      refuse(*this, "a number that is finite in float32", value);
    case Kind::kChoice: break;
  }
  if (const auto* text = std::get_if<std::string>(&value)) {
    std::string choice = usual_spelling(*text);
    if (std::ranges::find(choices, choice) != choices.end()) return choice;
  }
  refuse(*this, fmt::format("one of {}", fmt::join(choices, ", ")), value);
}

const Field& field_named(std::string_view name) {
  std::vector<std::string_view> known;
  for (const Field& field : case_fields()) {
    if (field.name == name) return field;
    known.push_back(field.name);
  }
  throw BadInput(unknown_name("field", name, known));
}

std::vector<Index> fitted(std::vector<Index> entries, Index count, Index most) {
  entries.resize(static_cast<size_t>(count), Index{entries.back()});
  for (Index& entry : entries) entry = std::min(entry, most);
  return entries;
}

Case canonical(Case c) {
  operation_of(c.op).fit(c);
  for (const Field& field : case_fields()) {
    if (!field.matters(c)) field.assign(c, field.fallback(c));
    if (field.is_listed(c)) fit_list(field, c);
    if (!field.has_rows(c)) continue;
    c.*field.table->rows = field.matters(c) ? field.table->drawn(c) : PageTable();
    if (field.has_rows(c)) field.table->name_recipe(c);
  }
  return c;
}

Case spelled_out(Case c) {
  const Case drawn = c;
  for (const Field& field : case_fields()) {
    if (field.list && !field.is_default(c) && !field.is_listed(c))
      c.*field.list->entries = field.list->drawn(drawn);
    if (field.table && field.matters(c)) c.*field.table->rows = field.table->drawn(drawn);
  }
  return canonical(c);
}

Case with_field(const Case& c, const Field& field, const FieldValue& value) {
  Case changed = c;
  for (const Field& other : case_fields()) {
    if (&other == &field) {
      field.assign(changed, value);
    } else if (other.is_default(c)) {
      other.assign(changed, other.fallback(changed));
    }
  }
  return canonical(changed);
}

std::string to_text(const FieldValue& value) {
  return std::visit(
      []<class T>(const T& held) -> std::string {
        if constexpr (std::is_same_v<T, std::monostate>) {
          return "none";
        } else {
          return fmt::format("{}", held);
        }
      },
      value);
}

std::string describe(const Case& c) {
  std::string text;
  for (const Field& field : case_fields()) {
    const bool main_size = field.name == "q_len" || field.name == "kv_len" || field.name == "head_dim";
    if (field.name == "op" || field.name == "dtype") {
      text += to_text(field.get(c)) + " ";
    } else if (field.is_listed(c)) {
      text += fmt::format("{}=[{}] ", field.name, fmt::join(c.*field.list->entries, ","));
    } else if (field.has_rows(c)) {
      std::vector<std::string> rows;
      for (const auto& row : c.*field.table->rows) rows.push_back(fmt::format("[{}]", fmt::join(row, ",")));
      text += fmt::format("{}=[{}] ", field.name, fmt::join(rows, ","));
    } else if (field.matters(c) && (main_size || !field.is_default(c))) {
      text += fmt::format("{}={} ", field.name, to_text(field.get(c)));
    }
  }
  text.pop_back();
  return text;
}

}  // namespace attncheck
