#include "fuzz/probe/slot_reading.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <numeric>

#include "fuzz/probe/readback.hpp"
#include "reference/masks.hpp"

namespace attncheck {
namespace {

Case plainly_filled(Case c) {
  c.unused_keys = MaskedKeys::kPlain;
  return c;
}

const AttentionProblem& without_gradients(AttentionProblem& problem) {
  problem.d_out = problem.d_lse = {};
  return problem;
}

}  // namespace

SlotReading::SlotReading(Runner& runner, const AttentionEvidence& evidence)
    : c(plainly_filled(evidence.subject)),
      problem(with_equal_scores(evidence.problem)),
      stored(c, without_gradients(problem)) {
  const Index slots = stored.key_slots().count(), channels = problem.v.columns();
  if (c.kv_storage == Storage::kDense || ceil_div(slots, channels) > kMostProbeCalls) return;
  weights = Tensor<float>({c.batch, c.heads, c.q_len, slots});
  for (Index first = 0; first < slots; first += channels) {
    const Index count = std::min(channels, slots - first);
    const auto mark = [&](const Slots& places, Tensor<float>& v) {
      std::ranges::fill(v.values(), 0.0F);
      for_each_row({1, v.heads(), count, 1},
                   [&](Index, Index h, Index n) { places.row(v, first + n, h)[n] = 1; });
    };
    const Tensor<float> out = runner.attention(c, problem, false, {.change_v = mark}).results.out;
    for_each_row(out.shape(), [&](Index b, Index h, Index i) {
      std::copy_n(out.row(b, h, i), count, weights.row(b, h, i) + first);
    });
  }
  bool is_readable = true;
  for_each_row(weights.shape(), [&](Index b, Index h, Index i) {
    if (i >= problem.q_len(b) || (h > 0 && h < c.heads - 1)) return;
    const float least = std::ranges::min(std::span(weights.row(b, h, i), static_cast<size_t>(slots)), {},
                                         [](float weight) { return weight > 0 ? weight : kInfinity; });
    // Weights add up to 1 at most. If these do not, something else than V was read.
    const std::span all(weights.row(b, h, i), static_cast<size_t>(slots));
    is_readable =
        is_readable && std::ranges::min(all) >= 0 && std::accumulate(all.begin(), all.end(), 0.0) < 1.25;
    SlotRow& row = rows.emplace_back(SlotRow{b, h, i, wanted_slots(b, h, i), {}});
    for (Index slot = 0; slot < slots; ++slot) {
      is_readable = is_readable && std::isfinite(weights(b, h, i, slot));
      if (weights(b, h, i, slot) > 0) row.used.insert(slot);
      if (least > 0 && weights(b, h, i, slot) > 1.25F * least) row.repeated.insert(slot);
    }
  });
  std::ranges::copy_if(rows, std::back_inserter(wrong),
                       [&](const SlotRow& row) { return is_readable && row.used != row.wanted; });
}

std::pair<const int32_t*, Index> SlotReading::with_width(std::string_view name) const {
  const OperandValues values = std::ranges::find(stored.tensors(), name, &StoredTensor::name)->values;
  return {static_cast<const int32_t*>(values.data), values.shape[3]};
}

Statement SlotReading::example() const {
  const SlotRow& row = wrong.front();
  Statements parts;
  if (const SlotSet extra = row.extra(); !extra.empty()) parts.emplace_back("uses-slots"_id, named(extra));
  if (const SlotSet missing = row.missing(); !missing.empty())
    parts.emplace_back("misses-slots"_id, named(missing));
  return {"slots-read-back"_id, row.i, row.b, parts};
}

std::vector<Picture> SlotReading::pictures() const {
  const Index slots = stored.key_slots().count();
  if (wrong.empty() || slots > Picture::kMostCells * 8 ||
      problem.q_len(wrong.front().b) > Picture::kMostCells)
    return {};
  Picture expected;
  expected.kind = Picture::Kind::kExpectedSlots;
  expected.batch = wrong.front().b;
  expected.rows = problem.q_len(expected.batch);
  expected.columns = slots;
  expected.column_shard = c.is_paged() ? c.page_size : 0;
  expected.output = table_text(expected.batch);
  Picture observed = expected;
  observed.kind = Picture::Kind::kObservedSlots;
  for (const SlotRow& row : rows) {
    if (row.b != expected.batch || row.h != wrong.front().h) continue;
    std::string& wanted = expected.cells.emplace_back(slots, Picture::kHidden);
    for (const Index slot : row.wanted) wanted[slot] = Picture::kVisible;
    std::string& used = observed.cells.emplace_back(wanted);
    for (const Index slot : row.extra()) used[slot] = Picture::kExtra;
    for (const Index slot : row.missing()) used[slot] = Picture::kMissing;
  }
  return {expected, observed};
}

SlotSet SlotReading::wanted_slots(Index b, Index h, Index i) const {
  std::vector<uint8_t> visible(static_cast<size_t>(c.kv_len));
  visible_keys(problem, b, h, i, visible);
  SlotSet slots;
  for (Index n = 0; n < stored.sequences()[b].cached; ++n) {
    if (visible[n] != 0) slots.insert(stored.key_slots().of[b][n]);
  }
  return slots;
}

// The first few runs of neighbours.
Statements SlotReading::named(const SlotSet& slots) const {
  constexpr size_t kMostRuns = 3;
  const Index size = c.is_paged() ? c.page_size : stored.key_slots().count();
  Statements runs;
  for (auto first = slots.begin(); first != slots.end();) {
    if (runs.size() == kMostRuns) {
      runs.emplace_back("more"_id, Index{std::distance(first, slots.end())});
      break;
    }
    const auto last =
        std::adjacent_find(first, slots.end(), [&](Index a, Index b) { return b != a + 1 || b % size == 0; });
    const Index from = *first % size, to = (last == slots.end() ? *slots.rbegin() : *last) % size;
    const char* const noun = c.is_paged() ? "slot" : "token";
    const Statement run = from == to ? Statement("index"_id, noun, from)
                                     : Statement("indices"_id, noun, Statement("run"_id, from, to));
    runs.push_back(c.is_paged() ? Statement("of-page"_id, run, id_of(*first)) : run);
    first = last == slots.end() ? last : std::next(last);
  }
  return runs;
}

std::string SlotReading::table_text(Index b) const {
  const std::vector<Index>& own = stored.key_slots().of[b];
  if (!c.is_paged())
    return own.empty() ? ""
                       : fmt::format("cu_seqlens_k[{}:{}] = [{}, {}]", b, b + 2, own.front(), own.back() + 1);
  std::vector<Index> row;
  for (const Index place : stored.pool().table[b]) row.push_back(stored.pool().ids[place]);
  return fmt::format("page_table[{}] = [{}], kv_lens[{}] = {}; pages drawn: {}", b, fmt::join(row, ", "), b,
                     problem.kv_len(b), fmt::join(stored.pool().ids, ", "));
}

}  // namespace attncheck
