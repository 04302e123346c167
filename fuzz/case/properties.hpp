// What conditions may ask of a case beside its fields.
#pragma once

#include "fuzz/case/fields.hpp"

namespace attncheck {

// A case field, `group` or `empty_rows`. Throws BadInput, with the nearest name.
const Field& field_or_property_named(std::string_view name);

// Whether it is read off the case's tensors, which takes time, and so cannot be set.
inline bool needs_tensors(const Field& field) { return !field.assign; }

}  // namespace attncheck
