// Conditions on case fields, as --where gives them.
#pragma once

#include "fuzz/case/fields.hpp"

namespace attncheck {

struct Condition {
  // What must lie in the spans: the field, or its remainder by, difference from or product with the operand.
  enum class Measure : uint8_t { kValue, kRemainder, kDifference, kProduct };

  static constexpr Index kLargestProduct = (Index{1} << 53) - 1;

  struct Span {
    FieldValue first, last;  // equal for a single value
  };

  const Field* field = nullptr;
  std::vector<Span> spans;  // their union
  Measure measure = Measure::kValue;
  std::variant<Index, const Field*> operand{};

  bool lists_values_of(std::string_view name) const {
    return measure == Measure::kValue && field->name == name;
  }
  bool allows(const FieldValue& measured) const;
  bool holds(const Case& c) const;

  // None if the operand is a field that the case does not use.
  std::optional<Index> operand_in(const Case& c) const;
  // For a condition on a remainder: the least size from `size` up that meets it, or else `size`.
  Index raised(Index size, const Case& c) const;
};

// "head_dim=64,128", "q_len=1..512", "kv_len=1000..", "softcap=none", "dtype!=fp32", "head_dim>32",
// "kv_len%64!=0", "q_len%mesh=0", "q_len>kv_len", "q_len-kv_len>64" or "batch*heads>132". Throws BadInput,
// which starts with `source`.
Condition parse_condition(std::string_view text, std::string_view source = "--where");

// Two lists of values for one field, as from "q_len>8" and "q_len<99", become one condition.
std::vector<Condition> parse_conditions(const std::vector<std::string>& texts,
                                        std::string_view source = "--where");

// A kernel's own conditions. The kernel is given a number for the default scale too, so they hold of that.
class DeclaredConditions {
 public:
  DeclaredConditions() = default;
  // Throws BadInput.
  explicit DeclaredConditions(std::vector<std::string> texts)
      : texts_(std::move(texts)), conditions_(parse_conditions(texts_, "where")) {}

  const std::vector<std::string>& texts() const { return texts_; }
  const std::vector<Condition>& conditions() const { return conditions_; }

  static bool holds(const Condition& condition, const Case& c);
  // The first that the case does not meet.
  const Condition* unmet(const Case& c) const;
  // Leaves out those that are read off a case's tensors.
  DeclaredConditions on_fields() const;

 private:
  std::vector<std::string> texts_;
  std::vector<Condition> conditions_;
};

}  // namespace attncheck
