#include "fuzz/case/unusual.hpp"

#include "fuzz/case/feature.hpp"

namespace attncheck {

Statements unusual_inputs(const Case& c) {
  const std::initializer_list<std::pair<bool, StatementId>> kinds{
      {has_depth(c.values), "unusual-far-scores"_id},
      {c.values == Values::kTiny || c.values == Values::kHuge || c.do_values == DoValues::kTiny,
       "unusual-extreme-values"_id},
      {std::max(c.masked_keys, c.unused_keys) != MaskedKeys::kPlain, "unusual-extreme-hidden-keys"_id},
      {std::ranges::any_of(kViewMembers, [&](View Case::*view) { return c.*view == View::kFar; }),
       "unusual-far-offsets"_id}};
  Statements found;
  for (const auto& [present, kind] : kinds) {
    if (present) found.emplace_back(kind);
  }
  for (const Feature* feature : features()) {
    const Statement kind = feature->is_used(c) ? feature->unusual_input(c) : Statement();
    if (kind && std::ranges::count(found, kind) == 0) found.push_back(kind);
  }
  return found;
}

}  // namespace attncheck
