#include "fuzz/isolate/size_rules.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

namespace attncheck {
namespace {

std::vector<SizeRule> periodic_rules(std::string_view name, Index failing, bool on_mesh) {
  std::vector<SizeRule> rules;
  if (on_mesh) {
    rules.push_back({{"not-a-multiple"_id, name, "mesh"},
                     [](Index size, Index mesh) { return size % mesh != 0; },
                     "%mesh!=0"});
    rules.push_back({{"not-a-multiple"_id, name, "2 * mesh"},
                     [](Index size, Index mesh) { return size % (2 * mesh) != 0; }});
  }
  for (Index tile = 2; tile <= 256; tile *= 2) {
    rules.push_back({{"not-a-multiple"_id, name, tile},
                     [=](Index size, Index) { return size % tile != 0; },
                     fmt::format("%{}!=0", tile)});
    rules.push_back({{"remainder-is"_id, name, tile, failing % tile},
                     [=](Index size, Index) { return size % tile == failing % tile; },
                     fmt::format("%{}={}", tile, failing % tile)});
  }
  rules.push_back(
      {{"not-a-power-of-two"_id, name}, [](Index size, Index) { return (size & (size - 1)) != 0; }});
  return rules;
}

Statement threshold_for(std::string_view name, Index passing, Index failing, bool marginal) {
  constexpr Index kTile = 32, kLarge = 256;
  const bool adjacent = passing == failing - 1;
  if (marginal && !(adjacent && passing % kTile == 0))
    return failing < kLarge ? Statement() : Statement("size-is-large"_id, name);
  return adjacent ? Statement("above"_id, name, passing) : Statement("at-least"_id, name, failing);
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
  Statement threshold = below == passing.begin()
                            ? Statement()
                            : threshold_for(name, *std::prev(below), least, is_marginal(least));
  if (agrees([](Index) { return true; })) return {threshold};

  // A rule that needs no threshold is the plainer one. It must rest on several sizes of each kind.
  const bool enough = failing.size() >= 3 && std::distance(below, passing.end()) >= 3;
  SizeRule with_threshold;
  for (const SizeRule& rule : periodic_rules(name, least, mesh > 1)) {
    const auto holds = [&](Index size) { return rule.holds(size, mesh); };
    if (!enough || !agrees(holds)) continue;
    if (!threshold || std::none_of(passing.begin(), below, holds)) return rule;
    if (!with_threshold.what)
      with_threshold = {{"all-of"_id, Statements{threshold, rule.what}}, rule.holds, rule.where};
  }
  if (with_threshold.what) return with_threshold;

  const Index most = *failing.rbegin();
  // Only queries have paths for a few of them. Another size that passes so soon has outgrown some setting.
  constexpr Index kLeastTile = 16;
  if (most < kLeastTile && name != "head_dim" && (name != "q_len" || (least > 1 && most < 4) || mesh > 1))
    return {threshold};
  // A kernel has few head dims, and often code for each.
  const Index least_passes = name == "head_dim" ? 1 : 3;
  if (passing.lower_bound(most) != below || std::distance(below, passing.end()) < least_passes ||
      is_marginal(most))
    return {};
  return {
      least == most ? Statement("size-is"_id, name, least) : Statement("size-between"_id, name, least, most),
      [next_passing = *below](Index size, Index) { return size < next_passing; }, fmt::format("<{}", *below),
      *below};
}

}  // namespace attncheck
