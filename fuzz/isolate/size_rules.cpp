#include "fuzz/isolate/size_rules.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

namespace attncheck {
namespace {

std::vector<SizeRule> periodic_rules(std::string_view name, Index failing, bool on_mesh) {
  std::vector<SizeRule> rules;
  if (on_mesh) {
    rules.push_back({fmt::format("{} is not a multiple of mesh", name),
                     [](Index size, Index mesh) { return size % mesh != 0; }, "%mesh!=0"});
    rules.push_back({fmt::format("{} is not a multiple of 2 * mesh", name),
                     [](Index size, Index mesh) { return size % (2 * mesh) != 0; }});
  }
  for (Index tile = 2; tile <= 256; tile *= 2) {
    rules.push_back({fmt::format("{} is not a multiple of {}", name, tile),
                     [=](Index size, Index) { return size % tile != 0; }, fmt::format("%{}!=0", tile)});
    rules.push_back({fmt::format("{} % {} = {}", name, tile, failing % tile),
                     [=](Index size, Index) { return size % tile == failing % tile; },
                     fmt::format("%{}={}", tile, failing % tile)});
  }
  rules.push_back({fmt::format("{} is not a power of two", name),
                   [](Index size, Index) { return (size & (size - 1)) != 0; }});
  return rules;
}

std::string threshold_for(std::string_view name, Index passing, Index failing, bool marginal) {
  constexpr Index kTile = 32, kLarge = 256;
  const bool adjacent = passing == failing - 1;
  if (marginal && !(adjacent && passing % kTile == 0))
    return failing < kLarge ? "" : fmt::format("{} is large", name);
  return adjacent ? fmt::format("{} > {}", name, passing) : fmt::format("{} >= {}", name, failing);
}

}  // namespace

SizeRule rule_for(std::string_view name, const Scan& scan, Index mesh,
                  const std::function<bool(Index)>& is_marginal) {
  std::set<Index> failing, passing;
  for (const auto& [size, fails] : scan) (fails ? failing : passing).insert(size);
  if (passing.empty()) return {};
  const Index least = *failing.begin();
  const auto agrees = [&](const auto& rule) {
    return std::ranges::all_of(
        scan, [&](const auto& tried) { return tried.second == (tried.first >= least && rule(tried.first)); });
  };
  const auto below = passing.lower_bound(least);
  std::string threshold =
      below == passing.begin() ? "" : threshold_for(name, *std::prev(below), least, is_marginal(least));
  if (agrees([](Index) { return true; })) return {threshold};

  // A rule that needs no threshold is the plainer one. It must rest on several sizes of each kind.
  const bool enough = failing.size() >= 3 && std::distance(below, passing.end()) >= 3;
  SizeRule with_threshold;
  for (const SizeRule& rule : periodic_rules(name, least, mesh > 1)) {
    const auto holds = [&](Index size) { return rule.holds(size, mesh); };
    if (!enough || !agrees(holds)) continue;
    if (threshold.empty() || std::none_of(passing.begin(), below, holds)) return rule;
    if (with_threshold.text.empty())
      with_threshold = {fmt::format("{} and {}", threshold, rule.text), rule.holds, rule.where};
  }
  if (!with_threshold.text.empty()) return with_threshold;

  const Index most = *failing.rbegin();
  // A kernel has few head dims, and often code for each.
  const Index least_passes = name == "head_dim" ? 1 : 3;
  if (passing.lower_bound(most) != below || std::distance(below, passing.end()) < least_passes ||
      is_marginal(most))
    return {};
  return {
      fmt::format("{} is {}", name,
                  least == most ? std::to_string(least) : fmt::format("from {} to about {}", least, most)),
      [next_passing = *below](Index size, Index) { return size < next_passing; }, fmt::format("<{}", *below),
      *below};
}

}  // namespace attncheck
