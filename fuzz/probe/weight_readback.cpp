// With one-hot V and the case's own Q and K, out holds the softmax itself.

#include <set>

#include "fuzz/probe/quantities.hpp"
#include "fuzz/probe/readback.hpp"
#include "fuzz/probe/weight_differences.hpp"

namespace attncheck {
namespace {

constexpr double kLeastFp16Normal = 0x1p-14;

struct Weight {
  double gap;    // how far its score lies below the row's highest
  double ratio;  // to the exact weight
};

using WeightRow = std::vector<Weight>;  // those that the type can hold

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
    for (Index n = 0; n < std::ssize(own); ++n) {
      const double exact = std::exp(own[n] - lse(b, h, i, 0));
      if (exact > (p.dtype == DType::kFp16 ? 0x1p-23 : 0x1p-100))
        row.push_back({top - own[n], (*weights)(b, h, i, n) / height / exact});
    }
  });
  return rows;
}

// Keys with low scores that get no weight at all, while every other key gets its own.
Statement dropped_weights(const std::vector<WeightRow>& rows, DType type) {
  double least_gap = kInfinity;
  for (const WeightRow& row : rows) {
    for (const Weight& weight : row) {
      if (weight.ratio == 0) least_gap = std::min(least_gap, weight.gap);
      if (weight.ratio != 0 && weight.gap < 6 && !(std::abs(weight.ratio - 1) < 0.25)) return {};
    }
  }
  if (least_gap < 4 || least_gap == kInfinity) return {};
  if (type == DType::kFp16 && std::abs(least_gap + std::log(kLeastFp16Normal)) < 0.7)
    return "subnormal-weights-flushed"_id;
  return {"low-scores-skipped"_id, std::floor(least_gap)};
}

// The channels of out that are wrong, if others are right throughout.
std::vector<Index> wrong_channels(const Marks& out) {
  std::set<Index> channels;
  for (Index n = 0; n < std::ssize(out.marks.values()); ++n) {
    if (out.marks.values()[n] == Mark::kWrong) channels.insert(n % out.marks.columns());
  }
  return std::ssize(channels) < out.marks.columns() ? std::vector(channels.begin(), channels.end())
                                                    : std::vector<Index>();
}

// Weights can be read from out only if that is linear in V.
Statement out_without_values(Runner& runner, const AttentionEvidence& piece) {
  AttentionProblem p = piece.problem;
  p.d_out = p.d_lse = {};
  std::ranges::fill(p.v.values(), 0.0F);
  const auto is_zero = [](const Tensor<float>& values) {
    return std::ranges::all_of(values.values(), [](float value) { return value == 0; });
  };
  const Tensor<float> out = runner.attention(piece.subject, p).results.out;
  if (has_nan(out) || is_zero(out)) return {};
  AttentionProblem without_k = p;
  std::ranges::fill(without_k.k.values(), 0.0F);
  if (is_zero(runner.attention(piece.subject, without_k).results.out))
    return piece.subject.v_in_k ? "values-from-beyond-v"_id : "values-from-k"_id;
  const auto clear = [](const Slots&, Tensor<float>& v) { std::ranges::fill(v.values(), 0.0F); };
  if (is_zero(runner.attention(piece.subject, p, false, {.change_v = clear}).results.out))
    return piece.subject.appends ? "values-from-slots-to-fill"_id : "values-from-unused-slots"_id;
  const Scores scores = scores_of(p);
  Quantity added(piece.subject, kLikeOut, Tensor<double>(out.shape()));
  added.beside("weight-beside-keys"_id, [&](const Shape& at) { return 1 - total_weight(scores, at); });
  for (Index n = 0; n < std::ssize(out.values()); ++n) {
    const Shape at = place_in(out.shape(), n);
    if (at[2] < p.q_len(at[0]))
      added.readings.push_back(
          {{at}, out.values()[n], readback_noise(piece) * std::abs(out.values()[n]) + 1e-7});
  }
  return {"in-out-without-v"_id, difference("out", {&added, 1})};
}

std::optional<WeightReading> read_in_channels(Runner& runner, AttentionEvidence piece,
                                              std::span<const Index> channels) {
  constexpr float kHeight = 64;  // so that small weights do not underflow in out
  AttentionProblem& p = piece.problem;
  // The probe's V takes the place of those channels of K.
  for_each_row(piece.subject.v_in_k ? p.q.shape() : Shape{},
               [&](Index b, Index h, Index i) { std::fill_n(p.q.row(b, h, i), p.v.columns(), 0.0F); });
  const std::optional<Tensor<float>> weights = read_weights(runner, piece.subject, p, kHeight, channels);
  if (!weights) return std::nullopt;
  Tensor<double> used(weights->shape());
  std::ranges::transform(weights->values(), used.values().begin(),
                         [](float weight) { return std::isnan(weight) ? kInfinity : weight / kHeight; });
  return WeightReading(std::move(piece), used);
}

}  // namespace

std::vector<std::set<Index>> read_block_starts(Runner& runner, const AttentionEvidence& piece) {
  const std::optional<WeightReading> reading =
      can_take_probes(piece) ? read_in_channels(runner, piece, {}) : std::nullopt;
  return reading ? jumps_in(*reading) : std::vector<std::set<Index>>();
}

Diagnosis read_softmax_back(Runner& runner, std::span<const AttentionEvidence> pieces) {
  if (const Statement added = pieces.empty() ? Statement() : out_without_values(runner, pieces.front()))
    return added;
  std::vector<Marks> marks;
  for (const AttentionEvidence& piece : pieces)
    marks.push_back(marks_of(piece.subject, kOutIndex, piece.results.out, piece.expected.out));
  const Statement region = region_along(marks, 3);
  std::vector<Index> channels;
  const WeightReader read = [&](AttentionEvidence piece) {
    return read_in_channels(runner, std::move(piece), channels);
  };
  std::vector<WeightReading> readings;
  // The first is read last, so that its channels stay for further readings.
  for (size_t n = pieces.size(); n-- > 0;) {
    if (region) channels = wrong_channels(marks[n]);
    std::optional<WeightReading> reading = read(pieces[n]);
    if (reading && !reading->is_right()) readings.insert(readings.begin(), std::move(*reading));
  }
  Diagnosis found = weight_difference(readings, read, Pass::kForward);
  if (found.lines.empty()) return found;
  // Without a rule, what was read counts as the weights only if it accounts for out.
  if (const WeightReading& first = readings.front();
      !found.cause && !region && !first.probe.subject.v_in_k &&
      !first.accounts_for(runner.attention(first.probe.subject, first.probe.problem).results.out,
                          Pass::kForward))
    return {};
  if (region) found.lines.front() = in_region(region, found.lines.front());
  if (pieces.front().subject.v_in_k) found.lines.front() = {"beyond-v"_id, found.lines.front()};
  if (found.cause) found.cause = found.lines.front();
  return found;
}

Statement read_lost_weights_back(Runner& runner, std::span<const AttentionEvidence> failing) {
  const auto size = [](const AttentionEvidence& piece) { return piece.results.out.values().size(); };
  const AttentionEvidence& largest = *std::ranges::max_element(failing, {}, size);
  std::vector<WeightRow> rows;
  for (const AttentionEvidence* piece : {&failing.front(), &largest})
    std::ranges::move(read_rows(runner, piece->subject, piece->problem), std::back_inserter(rows));
  return dropped_weights(rows, largest.problem.dtype);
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
