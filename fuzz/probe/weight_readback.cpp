// With one-hot V and the case's own Q and K, out holds the softmax itself.

#include <map>

#include "fuzz/case/fields.hpp"
#include "fuzz/inputs/inputs.hpp"
#include "fuzz/probe/readback.hpp"
#include "reference/shards.hpp"

namespace attncheck {
namespace {

constexpr double kLeastFp16Normal = 0x1p-14;

struct Weight {
  Index key;
  double gap;    // how far its score lies below the row's highest
  double ratio;  // to the exact weight
};

struct WeightRow {
  std::vector<Weight> weights;  // those that the type can hold
  double noise = 0;             // how far a correct kernel's ratios may lie from 1
};

std::vector<WeightRow> read_rows(Runner& runner, const Case& c, const AttentionProblem& p) {
  // So that small weights do not underflow in out.
  const float height = p.kv_dtype ? 64 : 0x1p14F;
  const std::optional<Tensor<float>> weights = c.v_in_k ? std::nullopt : read_weights(runner, c, p, height);
  if (!weights) return {};
  const Scores all = scores_of(p);
  const Tensor<double>&scores = all.whole, &lse = all.lse;
  std::vector<WeightRow> rows;
  for_each_row(scores.shape(), [&](Index b, Index h, Index i) {
    const std::span own(scores.row(b, h, i), static_cast<size_t>(scores.columns()));
    const double top = std::ranges::max(own);
    if (top == -kInfinity || i >= p.q_len(b)) return;
    WeightRow& row = rows.emplace_back();
    row.noise = 2.1 * unit_roundoff(p.dtype) + 0x1p-18 * (std::abs(top) + 32);
    for (Index n = 0; n < std::ssize(own); ++n) {
      const double exact = std::exp(own[n] - lse(b, h, i, 0));
      if (exact > (p.dtype == DType::kFp16 ? 0x1p-23 : 0x1p-100))
        row.weights.push_back({n, top - own[n], (*weights)(b, h, i, n) / height / exact});
    }
  });
  return rows;
}

// Keys with low scores that get no weight at all, while every other key gets its own.
Statement dropped_weights(const std::vector<WeightRow>& rows, DType type) {
  double least_gap = kInfinity;
  for (const WeightRow& row : rows) {
    for (const Weight& weight : row.weights) {
      if (weight.ratio == 0) least_gap = std::min(least_gap, weight.gap);
      if (weight.ratio != 0 && weight.gap < 6 && !(std::abs(weight.ratio - 1) < 0.25)) return {};
    }
  }
  if (least_gap < 4 || least_gap == kInfinity) return {};
  if (type == DType::kFp16 && std::abs(least_gap + std::log(kLeastFp16Normal)) < 0.7)
    return "subnormal-weights-flushed"_id;
  return {"low-scores-skipped"_id, std::floor(least_gap)};
}

struct Spread {
  double low = kInfinity, high = -kInfinity;

  void add(double value) {
    low = std::min(low, value);
    high = std::max(high, value);
  }
  double width() const { return high - low; }
};

// How the ratios of a row vary: not at all, only from one block of keys to another, or within blocks.
enum class Pattern : uint8_t { kRight, kWrongSum, kWrongBlocks, kOther };

Pattern pattern_of(const WeightRow& row, const Case& c) {
  constexpr Index kLeastTile = 16;
  const ShardPlan plan(c.kv_len, c.mesh, 1, c.shard_order);
  std::map<std::pair<Index, Index>, std::pair<Spread, Spread>> blocks;  // ratios and gaps
  Spread ratios, gaps;
  for (const Weight& weight : row.weights) {
    if (c.dtype == DType::kFp16 && weight.gap > 6) continue;  // near the subnormals
    if (!(weight.ratio > 0) || !std::isfinite(weight.ratio)) return Pattern::kOther;
    const sharding::Place place = plan.locate(weight.key);
    auto& [block_ratios, block_gaps] = blocks[{place.rank, place.slot / kLeastTile}];
    for (Spread* spread : {&ratios, &block_ratios}) spread->add(std::log(weight.ratio));
    for (Spread* spread : {&gaps, &block_gaps}) spread->add(weight.gap);
  }
  double widest_gaps = 0;
  for (const auto& [name, block] : blocks) {
    if (block.first.width() > 2 * row.noise) return Pattern::kOther;
    widest_gaps = std::max(widest_gaps, block.second.width());
  }
  // An error that follows the scores looks like one of blocks, unless the scores vary within a block.
  if (widest_gaps < std::max(0.5, gaps.width() / 3)) return Pattern::kRight;
  if (ratios.width() > 2 * row.noise) return Pattern::kWrongBlocks;
  return ratios.low > row.noise || ratios.high < -row.noise ? Pattern::kWrongSum : Pattern::kRight;
}

// The case, and the same with plain values and in the finest type, where small errors stand out.
std::vector<Case> probing_cases(const Case& c, const Declaration& declaration) {
  std::vector<Case> cases{c, with_field(c, field_named("values"), std::string("normal"))};
  for (const char* type : {"fp32", "fp16"}) {
    const Case finer = with_field(cases[1], field_named("dtype"), std::string(type));
    if (c.dtype != DType::kBf16 || undeclared_field(declaration, finer) != nullptr) continue;
    cases.push_back(finer);
    break;
  }
  return cases;
}

}  // namespace

Statement read_weights_back(Runner& runner, std::span<const AttentionEvidence> failing) {
  const auto size = [](const AttentionEvidence& piece) { return piece.results.out.values().size(); };
  const AttentionEvidence& largest = *std::ranges::max_element(failing, {}, size);
  std::vector<WeightRow> rows;
  for (const AttentionEvidence* piece : {&failing.front(), &largest})
    std::ranges::move(read_rows(runner, piece->subject, piece->problem), std::back_inserter(rows));
  if (Statement dropped = dropped_weights(rows, largest.problem.dtype)) return dropped;

  Pattern worst = Pattern::kRight;
  for (const Case& c : probing_cases(largest.subject, runner.declaration())) {
    for (const WeightRow& row : read_rows(runner, c, build_attention(c)))
      worst = std::max(worst, pattern_of(row, c));
    if (worst == Pattern::kOther) return {};
  }
  if (worst == Pattern::kRight) return {};
  return worst == Pattern::kWrongSum ? "wrong-row-sum"_id : "wrong-rescale"_id;
}

// Misread bytes are often NaN, which fits nothing. This bias is the same for all keys in float32, and
// alternates in a 16-bit type.
Statement read_bias_type_back(Runner& runner, std::span<const AttentionEvidence> failing) {
  constexpr uint32_t kAlternating = 0x3f80c080;
  const AttentionEvidence& piece = *std::ranges::max_element(
      failing, {}, [](const AttentionEvidence& each) { return each.problem.k.rows(); });
  AttentionProblem probe = piece.problem;
  if (probe.bias.empty() || probe.bias_dtype != DType::kFp32 || probe.dtype == DType::kFp32) return {};
  probe.d_out = {};
  const auto error_with = [&](float bias) {
    std::ranges::fill(probe.bias.values(), bias);
    const Results results{runner.attention(piece.subject, probe).results.out};
    return error_over_bound(
        {piece.subject, probe, piece.conventions, expect(probe, piece.conventions), results});
  };
  if (error_with(0) > 1 || error_with(std::bit_cast<float>(kAlternating)) < kGrossError) return {};
  return "bias-misread"_id;
}

}  // namespace attncheck
