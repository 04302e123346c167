#include "fuzz/cases/unusual.hpp"

#include <algorithm>

namespace attncheck {

std::vector<std::string_view> unusual_inputs(const Case& c) {
  constexpr Index kVast = Index{1} << 30;
  const double scale = c.scale.value_or(1);
  const std::initializer_list<std::pair<bool, std::string_view>> kinds{
      {has_depth(c.values), "scores far from zero"},
      {c.values == Values::kTiny || c.values == Values::kHuge || c.do_values == DoValues::kTiny,
       "values near the ends of the type's range"},
      {scale < 0, "a negative scale"},
      {scale >= 0 && scale < 1e-3, "a scale at or near 0"},
      {c.bias == Bias::kShifted || c.bias == Bias::kLowest, "a very large bias"},
      {c.masked_keys != MaskedKeys::kPlain, "extreme values in keys that no query sees"},
      {std::max({c.prefix, c.window_left.value_or(0), c.window_right.value_or(0)}) > kVast,
       "a window or prefix near 2^31"},
      {std::ranges::any_of(kViewMembers, [&](View Case::*view) { return c.*view == View::kFar; }),
       "offsets past 2^31 elements"}};
  std::vector<std::string_view> found;
  for (const auto& [present, words] : kinds) {
    if (present) found.push_back(words);
  }
  return found;
}

}  // namespace attncheck
