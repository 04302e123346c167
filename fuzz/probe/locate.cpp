#include "fuzz/probe/locate.hpp"

#include <fmt/format.h>

#include <cmath>

#include "fuzz/case/fields.hpp"
#include "fuzz/device/stage.hpp"
#include "fuzz/judge/compare.hpp"
#include "fuzz/protocol/wording.hpp"
#include "reference/masks.hpp"
#include "reference/shards.hpp"

namespace attncheck {
namespace {

struct WrongElements {
  std::array<std::set<Index>, 4> indices;  // along each axis
  std::vector<std::array<Index, 3>> rows;
  Index count = 0, poisoned = 0, nan = 0, infinite = 0, zero = 0;

  bool unwritten(bool zeroed) const { return (zeroed ? zero : poisoned) == count; }
};

WrongElements find_wrong(const Tensor<float>& got, const Expected& expected, std::span<const Index> sampled) {
  WrongElements wrong;
  for_each_row(expected.exact.shape(), [&](Index b, Index h, Index r) {
    const Index i = sampled.empty() ? r : sampled[r];
    const Index before = wrong.count;
    for (Index c = 0; c < got.columns(); ++c) {
      const float value = got(b, h, i, c);
      if (within_bound(value, expected.exact(b, h, r, c), expected.bound(b, h, r, c))) continue;
      ++wrong.count;
      wrong.poisoned += is_poison(value) ? 1 : 0;
      wrong.nan += std::isnan(value) ? 1 : 0;
      wrong.infinite += std::isinf(value) ? 1 : 0;
      wrong.zero += value == 0 ? 1 : 0;
      wrong.indices[3].insert(c);
    }
    if (wrong.count == before) return;
    wrong.rows.push_back({b, h, i});
    for (size_t axis = 0; axis < 3; ++axis) wrong.indices[axis].insert(wrong.rows.back()[axis]);
  });
  return wrong;
}

const char* state_of(const WrongElements& wrong, bool zeroed) {
  if (wrong.poisoned == wrong.count) return "never written";
  if (wrong.nan == wrong.count) return "NaN";
  if (wrong.infinite == wrong.count) return "infinite";
  if (wrong.zero == wrong.count) return zeroed ? "left at zero" : "zero";
  if (wrong.poisoned > 0) return "wrong, and in part never written";
  return wrong.nan + wrong.infinite > 0 ? "wrong, and in part not finite" : "wrong";
}

// "Channels 32 to 63 of out are never written, in head 1." An axis that is wrong throughout goes unnamed.
std::string sentence(const char* name, const char* row_noun, const Shape& judged, const WrongElements& wrong,
                     bool zeroed) {
  const std::array<const char*, 4> nouns{"batch", "head", row_noun, "channel"};
  std::vector<std::string> parts;
  bool plural = false;
  for (int axis = 3; axis >= 0; --axis) {
    if (std::ssize(wrong.indices[axis]) == judged[axis]) continue;
    if (parts.empty()) plural = wrong.indices[axis].size() > 1;
    parts.push_back(named_ranges(nouns[axis], wrong.indices[axis]));
  }
  const char* state = state_of(wrong, zeroed);
  if (parts.empty()) {
    if (element_count(judged) == 1) return fmt::format("The one element of {} is {}.", name, state);
    if (wrong.count == element_count(judged)) return fmt::format("All of {} is {}.", name, state);
    return fmt::format("{} of {} elements of {} are {}.", wrong.count, element_count(judged), name, state);
  }
  std::string subject = parts.front();
  subject[0] = static_cast<char>(std::toupper(subject[0]));
  parts.erase(parts.begin());
  return fmt::format("{} of {} {} {}{}{}.", subject, name, plural ? "are" : "is", state,
                     parts.empty() ? "" : ", in ", listed(parts));
}

// Ulysses holds the tokens by rank, as the other exchanges do, but computes by head.
std::string computing_ranks_note(const Case& c, const WrongElements& wrong, bool query_rows) {
  const Index share = ceil_div(c.heads, c.mesh);
  const Index group = query_rows ? 1 : c.heads / c.kv_heads;
  std::set<Index> ranks;
  for (const Index head : wrong.indices[1]) {
    for (Index h = head * group; h < (head + 1) * group; ++h) ranks.insert(h / share);
  }
  return fmt::format(" With {} head{} a rank, Ulysses computes them on {}.", share, share == 1 ? "" : "s",
                     named_ranges("rank", ranks));
}

std::string rank_note(const Case& c, const WrongElements& wrong, bool query_rows) {
  if (c.mesh == 1) return {};
  const ShardPlan plan(query_rows ? c.q_len : c.kv_len, c.mesh, 1, c.shard_order);
  std::set<Index> ranks;
  for (const Index row : wrong.indices[2]) ranks.insert(plan.locate(row).rank);
  const Index first = *wrong.indices[2].begin();
  const sharding::Place place = plan.locate(first);
  return fmt::format(
      " With {} shards, the wrong {} are on {}; global position {} is local position {} of rank {}.{}",
      to_text(field_named("shard_order").get(c)), query_rows ? "rows" : "keys", named_ranges("rank", ranks),
      first, place.slot, place.rank,
      c.exchange == Exchange::kUlysses ? computing_ranks_note(c, wrong, query_rows) : "");
}

std::string emptiness_note(const AttentionProblem& problem, const WrongElements& wrong, bool query_rows) {
  const Tensor<uint8_t> flags = query_rows ? empty_rows(problem) : keys_in_use(problem);
  const bool all_idle = std::ranges::all_of(wrong.rows, [&](const std::array<Index, 3>& row) {
    return query_rows ? flags(row[0], row[1], row[2], 0) != 0 : flags(row[0], row[1], 0, row[2]) == 0;
  });
  if (!all_idle) return {};
  return query_rows ? " Only empty rows are wrong: queries that see no key."
                    : " Only keys that no query sees are wrong.";
}

}  // namespace

Location locate(const AttentionEvidence& evidence, bool zeroed) {
  Location location;
  std::vector<std::string> right, also_wrong;
  for (size_t output = 0; output < kOutputNames.size(); ++output) {
    const Tensor<float>& got = *each_output(evidence.results)[output];
    if (got.empty()) continue;
    const Expected& expected = *each_output(evidence.expected)[output];
    const bool queries = has_query_rows(output);
    const WrongElements wrong =
        find_wrong(got, expected, queries ? evidence.problem.sampled_rows : std::span<const Index>());
    if (wrong.count == 0 || !location.text.empty()) {
      (wrong.count == 0 ? right : also_wrong).emplace_back(kOutputNames[output]);
      continue;
    }
    const std::string emptiness = emptiness_note(evidence.problem, wrong, queries);
    location = {
        sentence(kOutputNames[output], queries ? "row" : "key", expected.exact.shape(), wrong, zeroed) +
            emptiness + rank_note(evidence.subject, wrong, queries),
        wrong.unwritten(zeroed), wrong.poisoned > 0, queries && !emptiness.empty()};
  }
  if (!also_wrong.empty()) location.text += fmt::format(" Also wrong: {}.", listed(also_wrong));
  if (!right.empty() && !location.text.empty())
    location.text += fmt::format(" Within bounds: {}.", listed(right));
  return location;
}

Location locate(const RopeEvidence& evidence, bool zeroed) {
  const WrongElements wrong = find_wrong(evidence.out, expect(evidence.problem, evidence.out), {});
  if (wrong.count == 0) return {.text = "Only the signs of zeros are wrong.", .only_signs = true};
  return {sentence("out", "token", evidence.out.shape(), wrong, zeroed), wrong.unwritten(zeroed),
          wrong.poisoned > 0};
}

}  // namespace attncheck
