#pragma once

#include <memory>

#include "fuzz/case/declaration.hpp"
#include "fuzz/case/where.hpp"

namespace attncheck {

struct ModelConfig;

// The cases that a run may use: declared by the kernel, and let through by --where.
struct Scope {
  Declaration declaration;
  std::vector<Condition> where{};
  std::shared_ptr<const ModelConfig> model{};  // that cases are drawn around. Shrinking may leave it

  bool selects(const Case& c) const {
    return std::ranges::all_of(where, [&](const Condition& condition) { return condition.holds(c); });
  }

  bool admits(const Case& c) const {
    return contradiction(c) == nullptr && undeclared_field(declaration, c) == nullptr && selects(c);
  }

  // The first that lists the field's values.
  const Condition* condition_on(std::string_view field) const {
    const auto found = std::ranges::find_if(
        where, [&](const Condition& condition) { return condition.lists_values_of(field); });
    return found == where.end() ? nullptr : &*found;
  }

  // `size`, raised until it leaves a remainder that is selected for the field.
  Index with_selected_remainder(std::string_view field, Index size, const Case& c) const {
    for (const std::vector<Condition>* conditions : {&declaration.of(c.op).where.conditions(), &where}) {
      for (const Condition& condition : *conditions) {
        if (condition.measure == Condition::Measure::kRemainder && condition.field->name == field)
          size = condition.raised(size, c);
      }
    }
    return size;
  }
};

}  // namespace attncheck
