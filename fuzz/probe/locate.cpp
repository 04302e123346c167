#include "fuzz/probe/locate.hpp"

#include "fuzz/device/stage.hpp"
#include "fuzz/judge/compare.hpp"
#include "reference/masks.hpp"
#include "reference/shards.hpp"

namespace attncheck {
namespace {

struct WrongElements {
  Shape judged;
  std::array<std::set<Index>, 4> indices{};  // along each axis
  std::vector<std::array<Index, 3>> rows{};
  Index count = 0, poisoned = 0, nan = 0, infinite = 0, zero = 0;

  bool all_unwritten(Unwritten unwritten) const {
    return count == (unwritten == Unwritten::kZero ? zero : unwritten == Unwritten::kPoison ? poisoned : -1);
  }
};

WrongElements find_wrong(const Tensor<float>& got, const Expected& expected, std::span<const Index> sampled) {
  WrongElements wrong{expected.exact.shape()};
  for_each_row(wrong.judged, [&](Index b, Index h, Index r) {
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

Statement state_of(const WrongElements& wrong, Unwritten unwritten) {
  const StatementId poison = unwritten == Unwritten::kNever         ? "nan"_id
                             : unwritten == Unwritten::kPoisonOrNan ? "nan-or-unwritten"_id
                                                                    : "unwritten"_id;
  if (wrong.poisoned == wrong.count) return poison;
  if (wrong.nan == wrong.count) return "nan"_id;
  if (wrong.infinite == wrong.count) return "infinite"_id;
  if (wrong.zero == wrong.count) return unwritten == Unwritten::kZero ? "left-at-zero"_id : "zero"_id;
  if (wrong.poisoned > 0) return {"in-part"_id, poison};
  return wrong.nan + wrong.infinite > 0 ? Statement("in-part"_id, "not-finite"_id) : "wrong"_id;
}

// An axis that is wrong throughout goes unnamed.
Statement wrong_part(const char* name, const std::array<const char*, 4>& axes, const WrongElements& wrong,
                     Unwritten unwritten) {
  Statements parts;
  bool plural = false;
  for (int axis = 3; axis >= 0; --axis) {
    if (std::ssize(wrong.indices[axis]) == wrong.judged[axis]) continue;
    if (parts.empty()) plural = wrong.indices[axis].size() > 1;
    parts.push_back(indices_on(axes[axis], wrong.indices[axis]));
  }
  const Statement state = state_of(wrong, unwritten);
  const Index all = element_count(wrong.judged);
  if (!parts.empty()) {
    const Statements others(parts.begin() + 1, parts.end());
    return {plural ? "parts-are"_id : "part-is"_id, name, state, parts.front(),
            others.empty() ? Statement() : Statement("within"_id, others)};
  }
  if (wrong.count < all) return {"elements-are"_id, name, state, wrong.count, all};
  return {all == 1 ? "the-element-is"_id : "all-is"_id, name, state};
}

void add_ranks(const Case& c, const Dims& dims, const WrongElements& wrong, Statements& notes) {
  if (c.mesh == 1 || (dims[2] != Dim::kQueries && dims[2] != Dim::kKeys)) return;
  const ShardPlan plan(dims[2] == Dim::kQueries ? c.q_len : c.kv_len, c.mesh, 1, c.shard_order);
  std::set<Index> ranks;
  for (const Index row : wrong.indices[2]) ranks.insert(plan.locate(row).rank);
  const Index first = *wrong.indices[2].begin();
  const sharding::Place place = plan.locate(first);
  notes.emplace_back("held-by-ranks"_id, to_text(field_named("shard_order").get(c)), axis_name(dims[2]),
                     indices_on("rank", ranks), first, place.slot, place.rank);
  if (!is_ulysses(c)) return;
  // Ulysses holds the tokens by rank, as the other exchanges do, but computes by head.
  const Index share = ceil_div(c.heads, c.mesh);
  ranks.clear();
  for (Index h = 0; h < c.heads; ++h) {
    if (wrong.indices[1].contains(h / (c.heads / wrong.judged[1]))) ranks.insert(h / share);
  }
  notes.emplace_back("computed-by-ranks"_id, share, indices_on("rank", ranks));
}

// Whether the wrong rows are all of queries that see no key, or of keys that no query sees.
bool only_idle_rows(const AttentionProblem& problem, Dim rows, const WrongElements& wrong) {
  if (rows != Dim::kQueries && rows != Dim::kKeys) return false;
  const Tensor<uint8_t> flags = rows == Dim::kQueries ? empty_rows(problem) : keys_in_use(problem);
  return flags.batch() == wrong.judged[0] && flags.heads() == wrong.judged[1] &&
         std::ranges::all_of(wrong.rows, [&](const std::array<Index, 3>& row) {
           return rows == Dim::kQueries ? flags(row[0], row[1], row[2], 0) != 0
                                        : flags(row[0], row[1], 0, row[2]) == 0;
         });
}

}  // namespace

Statement indices_on(std::string_view axis, const std::set<Index>& indices) {
  constexpr size_t kMostRuns = 6;
  Statements runs;
  for (auto next = indices.begin(); next != indices.end();) {
    if (runs.size() == kMostRuns) {
      runs.emplace_back("more"_id, std::distance(next, indices.end()));
      break;
    }
    const Index first = *next++;
    Index last = first;
    // Two in a row read better as a list.
    while (indices.contains(first + 2) && next != indices.end() && *next == last + 1) last = *next++;
    runs.push_back(last == first ? Statement("value"_id, first) : Statement("run"_id, first, last));
  }
  return {indices.size() == 1 ? "index"_id : "indices"_id, axis, runs};
}

Location locate(const AttentionEvidence& evidence, Unwritten unwritten) {
  Location location;
  Statements notes, right, also_wrong;
  for (size_t output = 0; output < kOutputs.size(); ++output) {
    const Tensor<float>& got = *each_output(evidence.results)[output];
    if (got.empty()) continue;
    const char* name = kOutputs[output].name;
    const Dims& dims = kOutputs[output].dims;
    const WrongElements wrong =
        find_wrong(got, *each_output(evidence.expected)[output], judged_rows(evidence.problem, output));
    if (wrong.count == 0 || !notes.empty()) {
      (wrong.count == 0 ? right : also_wrong).emplace_back("value"_id, name);
      continue;
    }
    std::array<const char*, 4> axes{};
    std::ranges::transform(dims, axes.begin(), axis_name);
    notes.push_back(wrong_part(name, axes, wrong, unwritten));
    const bool idle = only_idle_rows(evidence.problem, dims[2], wrong);
    location = {{}, wrong.all_unwritten(unwritten), wrong.poisoned > 0, idle && has_query_rows(output)};
    if (idle) notes.emplace_back(location.only_empty_rows ? "only-empty-rows"_id : "only-unseen-keys"_id);
    add_ranks(evidence.subject, dims, wrong, notes);
  }
  if (notes.empty()) return {};
  if (!also_wrong.empty()) notes.emplace_back("also-wrong"_id, also_wrong);
  if (!right.empty()) notes.emplace_back("within-bounds"_id, right);
  location.where = {"together"_id, notes};
  return location;
}

Location locate(const RopeEvidence& evidence, Unwritten unwritten) {
  const WrongElements wrong = find_wrong(evidence.out, expect(evidence.problem, evidence.out), {});
  if (wrong.count == 0) return {.where = "only-signs"_id, .only_signs = true};
  return {wrong_part("out", {"batch", "head", "token", "channel"}, wrong, unwritten),
          wrong.all_unwritten(unwritten), wrong.poisoned > 0};
}

Location locate(const Results& results, const PerOutput<Expected>& expected, std::span<const size_t> outputs,
                Unwritten unwritten) {
  Location location;
  Statements notes, right, also_wrong;
  for (const size_t output : outputs) {
    const Tensor<float>& got = *each_output(results)[output];
    if (got.empty()) continue;
    const WrongElements wrong = find_wrong(got, *each_output(expected)[output], {});
    if (wrong.count == 0 || !notes.empty()) {
      (wrong.count == 0 ? right : also_wrong).emplace_back("value"_id, kOutputNames[output]);
      continue;
    }
    notes.push_back(
        wrong_part(kOutputNames[output], {"batch", "head", "token", "channel"}, wrong, unwritten));
    location = {{}, wrong.all_unwritten(unwritten), wrong.poisoned > 0};
  }
  if (notes.empty()) return {.where = "only-signs"_id, .only_signs = true};
  if (!also_wrong.empty()) notes.emplace_back("also-wrong"_id, also_wrong);
  if (!right.empty()) notes.emplace_back("within-bounds"_id, right);
  location.where = {"together"_id, notes};
  return location;
}

}  // namespace attncheck
