// What a kernel can declare and a case can exercise: types, shapes and features. They serve coverage, and
// tell findings apart.
#pragma once

#include <bitset>

#include "fuzz/case/declaration.hpp"

namespace attncheck {

struct Capability {
  std::string_view name;
  Op op;
  std::function<bool(const Case&)> used;
  std::function<bool(const OpDeclaration&)> declared;
  std::string_view choice_of{};  // the field, if other capabilities are other values of it
};

using CapabilitySet = std::bitset<128>;  // by index into all_capabilities()

std::span<const Capability> all_capabilities();
CapabilitySet capabilities_used(const Case& c);
CapabilitySet capabilities_declared(const Declaration& declaration);
CapabilitySet capability_named(std::string_view name);
// Whether one case can have both: a case has one operation, and one value of each field.
bool can_meet(const Capability& a, const Capability& b);

// For an operation's own rows.
Capability type_capability(std::string_view name, Op op, DType type);
bool uses_strides(const Case& c);
bool declares_strides(const OpDeclaration& declared);

}  // namespace attncheck
