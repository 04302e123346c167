#include "fuzz/isolate/head_count.hpp"

#include <algorithm>

#include "fuzz/case/fields.hpp"

namespace attncheck {
namespace {

constexpr std::string_view kRuleStart = "batch*heads>";

}  // namespace

std::optional<Index> head_count_limit(const Case& failing,
                                      const std::function<std::optional<bool>(const Case&)>& fails) {
  // Among fewer, another head may only bring luckier values.
  constexpr Index kFewestHeads = 9;
  const auto fails_with = [&](Index batch, Index heads) {
    Case c = failing;
    c.batch = batch;
    c.heads = c.kv_heads = heads;
    return fails(canonical(c));
  };
  Index failed = failing.batch * failing.heads;
  if (failed < kFewestHeads || failing.kv_heads != failing.heads || fails_with(1, failed) != true ||
      fails_with(failed, 1) != true)
    return std::nullopt;

  // Shrinking has seen it pass with one less of either.
  Index passed = failed - std::min(failing.batch, failing.heads);
  if (fails_with(1, passed) != false) return std::nullopt;
  while (failed - passed > 1) {
    const Index middle = (passed + failed) / 2;
    const std::optional<bool> result = fails_with(1, middle);
    if (!result) return std::nullopt;
    (*result ? failed : passed) = middle;
  }
  if (fails_with(passed, 1) != false || fails_with(failed, 1) != true) return std::nullopt;
  return passed;
}

std::string head_count_rule(Index limit) { return std::string(kRuleStart) + std::to_string(limit); }

bool has_head_count_rule(const std::vector<std::string>& size_rules) {
  return std::ranges::any_of(size_rules,
                             [](const std::string& rule) { return rule.starts_with(kRuleStart); });
}

}  // namespace attncheck
