#include "fuzz/case/unusual.hpp"

#include "fuzz/case/feature.hpp"

namespace attncheck {

std::vector<std::string_view> unusual_inputs(const Case& c) {
  const std::initializer_list<std::pair<bool, std::string_view>> kinds{
      {has_depth(c.values), "scores far from zero"},
      {c.values == Values::kTiny || c.values == Values::kHuge || c.do_values == DoValues::kTiny,
       "values near the ends of the type's range"},
      {std::max(c.masked_keys, c.unused_keys) != MaskedKeys::kPlain,
       "extreme values in keys that no query sees"},
      {std::ranges::any_of(kViewMembers, [&](View Case::*view) { return c.*view == View::kFar; }),
       "offsets past 2^31 elements"}};
  std::vector<std::string_view> found;
  for (const auto& [present, words] : kinds) {
    if (present) found.push_back(words);
  }
  for (const Feature* feature : features()) {
    const std::string_view words = feature->is_used(c) ? feature->unusual_input(c) : "";
    if (!words.empty() && std::ranges::count(found, words) == 0) found.push_back(words);
  }
  return found;
}

}  // namespace attncheck
