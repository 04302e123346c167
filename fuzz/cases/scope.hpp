#pragma once

#include "fuzz/cases/declaration.hpp"
#include "fuzz/cases/where.hpp"

namespace attncheck {

// The cases that a run may use: declared by the kernel, and let through by --where.
struct Scope {
  Declaration declaration;
  std::vector<Condition> where{};

  bool selects(const Case& c) const {
    return std::ranges::all_of(where, [&](const Condition& condition) { return condition.holds(c); });
  }

  bool admits(const Case& c) const {
    return contradiction(c) == nullptr && undeclared_field(declaration, c) == nullptr && selects(c);
  }

  const Condition* condition_on(std::string_view field) const {
    const auto found =
        std::ranges::find(where, field, [](const Condition& condition) { return condition.field->name; });
    return found == where.end() ? nullptr : &*found;
  }
};

}  // namespace attncheck
