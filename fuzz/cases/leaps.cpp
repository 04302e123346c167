#include "fuzz/cases/leaps.hpp"

#include "fuzz/cases/neighbours.hpp"

namespace attncheck {
namespace {

// Of a view's place and a tensor's contents, which mean nothing without it.
bool is_detail(const Field& field) { return field.condition && !field.name.ends_with("_view"); }

}  // namespace

std::vector<Case> leaps_from(const Case& c, const Scope& scope) {
  // Two queries and two keys, since one of each leaves most masks and strides without effect.
  const Case plain = shrink(c, scope, [&](const Case& smaller) {
    return smaller.q_len >= std::min<Index>(c.q_len, 2) && smaller.kv_len >= std::min<Index>(c.kv_len, 2);
  });
  std::vector<const Field*> options;
  for (const Field& field : case_fields()) {
    if (field.matters(c) && !is_shape_field(field) && !is_detail(field) && field.get(c) != field.get(plain) &&
        field.name != "seed" && field.name != "judged_rows")
      options.push_back(&field);
  }

  std::vector<Case> leaps;
  const auto add = [&](std::span<const Field* const> kept) {
    Case leap = plain;
    for (const Field& field : case_fields()) {
      if (std::ranges::count(kept, &field) > 0 ||
          (is_detail(field) && !field.matters(plain) && !field.is_default(c)))
        leap = with_field(leap, field, field.get(c));
    }
    leap = canonical(leap);
    if (leap != c && scope.admits(leap) && std::ranges::count(leaps, leap) == 0) leaps.push_back(leap);
  };
  add({});
  for (const Field* const option : options) add(std::array{option});
  // Each might take a compile.
  for (size_t a = 0; a < options.size() && !scope.declaration.compiles(); ++a) {
    for (size_t b = 0; b < a; ++b) add(std::array{options[a], options[b]});
  }
  add(options);
  return leaps;
}

}  // namespace attncheck
