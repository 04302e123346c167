// Conditions on case fields, as --where gives them.
#pragma once

#include "reference/fields.hpp"

namespace attncheck {

struct Condition {
  struct Span {
    FieldValue first, last;  // equal for a single value
  };

  const Field* field = nullptr;
  std::vector<Span> spans;  // their union

  bool allows(const FieldValue& value) const;
  bool holds(const Case& c) const { return field->applies_to(c.op) && allows(field->get(c)); }
};

// "head_dim=64,128", "q_len=1..512", "kv_len=1000..", "causal=true" or "softcap=none". Throws BadInput.
Condition parse_condition(std::string_view text);

}  // namespace attncheck
