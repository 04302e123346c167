// dV is P^T dO, dQ is dS K and dK is dS^T Q, with dS = P (dP - Delta) times the score's slope. One-hot
// channels that have no part in the scores show P and dS, and those tell which step is wrong.
#include <deque>
#include <map>
#include <numeric>
#include <utility>

#include "fuzz/case/draws.hpp"
#include "fuzz/probe/interventions.hpp"
#include "fuzz/probe/quantities.hpp"
#include "fuzz/probe/readback.hpp"
#include "fuzz/probe/weight_differences.hpp"
#include "reference/exact.hpp"
#include "reference/shards.hpp"

namespace attncheck {
namespace {

class ScoreGradients {
 public:
  // With a dO of that number.
  ScoreGradients(AttentionEvidence piece, Index number) : probe(std::move(piece)), p_(probe.problem) {
    for (Tensor<float>* tensor : {&p_.q, &p_.k}) {
      for_each_row(tensor->shape(), [&](Index b, Index h, Index i) {
        std::fill(tensor->row(b, h, i) + scoring_channels(), tensor->row(b, h, i) + tensor->columns(), 0.0F);
      });
    }
    p_.d_out = normal_tensor(p_.d_out.shape(), Draw(number, Stream::kDo));
    round_in_place(p_.dtype, p_.d_out.values());
    scores_ = scores_of(p_);
    out_ = exact_attention(p_).out;
  }

  bool read(Runner& runner, size_t output) {
    // The gradient of a bias is dS itself, but for the slope.
    const bool of_bias = output == kDbiasIndex;
    std::optional<Tensor<float>> shares =
        of_bias ? runner.attention(probe.subject, p_).results.dbias
                : read_shares(runner, probe.subject, p_, output, scoring_channels());
    if (!shares || shares->shape() != scores_.whole.shape()) return false;
    const double noise = readback_noise(probe);
    for_each_row(shares->shape(), [&](Index b, Index h, Index i) {
      const double row_delta = delta({b, h, i, 0});
      for (Index n = 0; n < shares->columns(); ++n) {
        const double own = weight({b, h, i, n});
        const double gain = of_bias ? own : own * p_.scale * slope({b, h, i, n}),
                     used = (*shares)(b, h, i, n);
        if (!(own > 0x1p-14) || gain == 0) continue;
        const double room = noise * (std::abs(used) + std::abs(gain) * (0.5 + std::abs(row_delta))) +
                            2 * underflow_error(p_.dtype);
        pairs.push_back({{b, h, i, n}, gain, dp({b, h, i, n}), row_delta, used, room});
      }
    });
    return std::ranges::all_of(pairs, [](const ReadPair& pair) { return std::isfinite(pair.used); });
  }

  bool is_right() const {
    return std::ranges::all_of(
        pairs, [](const ReadPair& pair) { return std::abs(pair.used - pair.right()) <= pair.room; });
  }

  // Nothing unless one Delta accounts for all the keys of each part of a row.
  std::optional<Quantity> deltas(const std::function<Index(Index key)>& part_of) const {
    std::map<Shape, std::pair<double, double>> ranges;
    for (const ReadPair& pair : pairs) {
      const double used = pair.dp - pair.used / pair.gain, room = pair.room / std::abs(pair.gain);
      auto& [least, most] =
          ranges.try_emplace({pair.at[0], pair.at[1], pair.at[2], part_of(pair.at[3])}, -kInfinity, kInfinity)
              .first->second;
      least = std::max(least, used - room);
      most = std::min(most, used + room);
      if (least > most) return std::nullopt;
    }
    Quantity found(probe.subject, kForEachQuery,
                   tabulated(p_.lse_shape(), [&](const Shape& at) { return delta(at); }));
    for (const auto& [at, range] : ranges)
      found.readings.push_back({{{at[0], at[1], at[2], 0}},
                                std::midpoint(range.first, range.second),
                                range.second - range.first + readback_noise(probe)});
    add_beside_delta(found);
    return found;
  }

  Quantity dps() const {
    Quantity found = for_each_pair([&](const Shape& at) { return dp(at); });
    for (const ReadPair& pair : pairs)
      found.readings.push_back(
          {{pair.at, pair.at[2]}, pair.used / pair.gain + pair.delta, pair.room / std::abs(pair.gain)});
    for (const auto& [name, count] : channel_counts())
      found.beside({"over-some-channels"_id, name},
                   [&, first = count](const Shape& at) { return dp(at, first); });
    found.beside({"tensor"_id, "scale"}, [&](const Shape&) { return p_.scale; });
    return found;
  }

  // Where the keys of a row have different ones.
  Quantity deltas_of_pairs() const {
    Quantity found = for_each_pair([&](const Shape& at) { return delta(at); });
    for (const ReadPair& pair : pairs)
      found.readings.push_back(
          {{pair.at, pair.at[2]}, pair.dp - pair.used / pair.gain, pair.room / std::abs(pair.gain)});
    if (!p_.d_lse.empty()) found.beside({"tensor"_id, "dlse"}, [&](const Shape& at) { return d_lse(at); });
    found.beside({"tensor"_id, "weight"}, [&](const Shape& at) { return weight(at); });
    found.beside({"tensor"_id, "dP"}, [&](const Shape& at) { return dp(at); });
    return found;
  }

  Quantity score_gradients() const {
    Quantity found = for_each_pair([](const Shape&) { return 0.0; });
    for (const ReadPair& pair : pairs) {
      found.right(pair.at[0], pair.at[1], pair.at[2], pair.at[3]) = pair.right();
      found.readings.push_back({{pair.at, pair.at[2]}, pair.used, pair.room});
    }
    found.beside({"tensor"_id, "weight"}, [&](const Shape& at) { return weight(at); });
    if (p_.softcap) found.beside({"tensor"_id, "softcap-slope"}, [&](const Shape& at) { return slope(at); });
    found.beside({"tensor"_id, "dP"}, [&](const Shape& at) { return dp(at); });
    found.beside({"tensor"_id, "delta"}, [&](const Shape& at) { return delta(at); });
    found.beside({"tensor"_id, "scale"}, [&](const Shape&) { return p_.scale; });
    return found;
  }

  double slope(const Shape& at) const { return 1 - std::pow(scores_.tanh(at[0], at[1], at[2], at[3]), 2); }

  struct ReadPair {
    Shape at;
    double gain, dp, delta, used, room;

    double right() const { return gain * (dp - delta); }
  };

  AttentionEvidence probe;
  std::vector<ReadPair> pairs;

 private:
  static constexpr Index kAllChannels = kMaxHeadDim;

  Index scoring_channels() const { return ceil_div(p_.q.columns(), 3); }

  double with_d_out(const Shape& at, const auto* row, Index channels) const {
    const float* const d_out = p_.d_out.row(at[0], at[1], at[2]);
    return std::inner_product(d_out, d_out + std::min(channels, p_.v.columns()), row, 0.0);
  }
  double dp(const Shape& at, Index channels = kAllChannels) const {
    return with_d_out(at, p_.v.row(at[0], at[1] / p_.group(), at[3]), channels);
  }
  double weight(const Shape& at) const {
    return std::exp(scores_.whole(at[0], at[1], at[2], at[3]) - scores_.lse(at[0], at[1], at[2], 0));
  }
  double d_lse(const Shape& at) const { return p_.d_lse.empty() ? 0 : p_.d_lse(at[0], at[1], at[2], 0); }
  double delta(const Shape& at, Index channels = kAllChannels) const {
    return with_d_out(at, out_.row(at[0], at[1], at[2]), channels) - d_lse(at);
  }

  // With the scores beside it, whose registers any later step may share.
  Quantity for_each_pair(const std::function<double(const Shape&)>& right) const {
    Quantity found(probe.subject, kForEachPair, tabulated(scores_.whole.shape(), right));
    found.pairs_of = &probe;
    found.others.emplace_back(Statement("tensor"_id, "score"), scores_.whole);
    found.beside({"tensor"_id, "dot"},
                 [&](const Shape& at) { return scores_.dot(at[0], at[1], at[2], at[3]) / p_.scale; });
    return found;
  }

  std::vector<std::pair<Statement, Index>> channel_counts() const {
    const Index all = p_.v.columns();
    const auto first = [](const Statement& count) { return Statement("first-channels"_id, count); };
    std::vector<std::pair<Statement, Index>> counts{{first({"tensor"_id, "head_dim"}), p_.q.columns()},
                                                    {first({"tensor"_id, "(v_head_dim / 2)"}), all / 2}};
    for (Index tile = 2; tile < all; tile *= 2) counts.emplace_back(first({"value"_id, tile}), tile);
    for (Index tile = 2; tile < all; tile *= 2)
      counts.emplace_back(Statement("whole-tiles-of"_id, tile), all / tile * tile);
    counts.emplace_back(first({"tensor"_id, "previous_power_of_2(v_head_dim)"}),
                        static_cast<Index>(std::bit_floor(static_cast<uint64_t>(all))));
    return counts;
  }

  void add_beside_delta(Quantity& found) const {
    const Index channels = p_.v.columns();
    const std::vector<double> ones(static_cast<size_t>(channels), 1);
    const auto out = [&](const Shape& at) { return out_.row(at[0], at[1], at[2]); };
    const auto add_sum = [&](const char* of, const std::function<double(const Shape&)>& sum) {
      found.beside({"rowsum"_id, of}, [&](const Shape& at) { return sum(at) - d_lse(at); });
    };
    add_sum("dO * dO",
            [&](const Shape& at) { return with_d_out(at, p_.d_out.row(at[0], at[1], at[2]), channels); });
    add_sum("O * O",
            [&](const Shape& at) { return std::inner_product(out(at), out(at) + channels, out(at), 0.0); });
    add_sum("dO", [&](const Shape& at) { return with_d_out(at, ones.data(), channels); });
    add_sum("O", [&](const Shape& at) { return std::accumulate(out(at), out(at) + channels, 0.0); });
    for (const auto& [name, count] : channel_counts())
      found.beside({"over-some-channels"_id, name},
                   [&, first = count](const Shape& at) { return delta(at, first); });
    // O may be read at another place than dO.
    const Extents rows(probe.subject, kForEachQuery, p_.lse_shape());
    for (const Misindexing& each : misindexings(rows)) {
      const std::vector<Index> sources = sources_under(each, rows);
      if (sources.empty() || std::ranges::count(sources, -1) > 0) continue;
      const auto other = [&](const auto& tensor, const Shape& at) {
        return &tensor.values()[sources[rows.offset_of(at)] * channels];
      };
      found.beside({"with-misindexed"_id, "O", each.how},
                   [&](const Shape& at) { return with_d_out(at, other(out_, at), channels) - d_lse(at); });
      found.beside({"with-misindexed"_id, "dO", each.how}, [&](const Shape& at) {
        return std::inner_product(out(at), out(at) + channels, other(p_.d_out, at), 0.0) - d_lse(at);
      });
    }
    const auto lse = [&](const Shape& at) { return scores_.lse(at[0], at[1], at[2], 0); };
    found.beside({"tensor"_id, "lse"}, lse);
    found.beside({"tensor"_id, "scale"}, [&](const Shape&) { return p_.scale; });
    found.beside({"tensor"_id, "v_head_dim"}, [&](const Shape&) { return static_cast<double>(channels); });
    found.beside({"tensor"_id, "total-weight"}, [&](const Shape& at) { return total_weight(scores_, at); });
    found.beside({"tensor"_id, "row-sum"}, [&](const Shape& at) {
      const double* const row = scores_.whole.row(at[0], at[1], at[2]);
      return std::exp(lse(at) - *std::max_element(row, row + p_.k.rows()));
    });
    if (!p_.d_lse.empty()) found.beside({"tensor"_id, "dlse"}, [&](const Shape& at) { return d_lse(at); });
  }

  AttentionProblem& p_;
  Scores scores_;
  Tensor<double> out_;
};

// The factor on each pair's dS, if that is the same for any dO. NaN where it cannot be told.
std::optional<std::pair<AttentionEvidence, Tensor<double>>> read_gains(Runner& runner,
                                                                       const AttentionEvidence& piece,
                                                                       size_t output) {
  std::array<ScoreGradients, 2> draws{ScoreGradients(piece, 1), ScoreGradients(piece, 2)};
  for (ScoreGradients& draw : draws) {
    if (!draw.read(runner, output)) return std::nullopt;
  }
  const Case& c = piece.subject;
  Tensor<double> factors({c.batch, c.heads, c.q_len, c.kv_len}, NAN);
  for (size_t n = 0; n < draws[0].pairs.size(); ++n) {
    const auto [weaker, stronger] =
        std::minmax(draws[0].pairs[n], draws[1].pairs[n],
                    [](const auto& x, const auto& y) { return std::abs(x.right()) < std::abs(y.right()); });
    if (std::abs(stronger.dp - stronger.delta) < 1.5 + 3 * std::abs(stronger.delta)) continue;
    const double factor = stronger.used / stronger.right();
    if (std::abs(weaker.used - factor * weaker.right()) > 3 * std::max(1.0, std::abs(factor)) * weaker.room)
      return std::nullopt;
    factors(stronger.at[0], stronger.at[1], stronger.at[2], stronger.at[3]) = factor;
  }
  return std::pair(std::move(draws[0].probe), std::move(factors));
}

Quantity slopes_from(const AttentionEvidence& probe, const Tensor<double>& factors) {
  const Scores scores = scores_of(probe.problem);
  const auto tanh = [&](const Shape& at) { return scores.tanh(at[0], at[1], at[2], at[3]); };
  const double cap = probe.problem.softcap.value_or(1);
  Quantity slopes(probe.subject, kForEachPair, scores.tanh);
  for (Index n = 0; n < std::ssize(factors.values()); ++n) {
    double& slope = slopes.right.values()[n];
    slope = 1 - slope * slope;
    const double used = slope * factors.values()[n];
    if (!std::isnan(used))
      slopes.readings.push_back({{place_in(factors.shape(), n)},
                                 used,
                                 2 * readback_noise(probe) * std::max(slope, std::abs(used)) + 0x1p-18});
  }
  slopes.beside({"tensor"_id, "softcap"}, [&](const Shape&) { return cap; });
  const auto add = [&](const char* formula, const std::function<double(double)>& of_tanh) {
    slopes.beside({"of-tanh"_id, formula}, [&](const Shape& at) { return of_tanh(tanh(at)); });
  };
  add("1 - t", [](double t) { return 1 - t; });
  add("1 + t^2", [](double t) { return 1 + t * t; });
  add("t^2", [](double t) { return t * t; });
  add("1 - (softcap * t)^2", [&](double t) { return 1 - cap * cap * t * t; });
  add("1 - tanh(t)^2", [](double t) { return 1 - std::pow(std::tanh(t), 2); });
  add("1 - atanh(t)^2", [](double t) { return 1 - std::pow(std::atanh(t), 2); });
  slopes.others.emplace_back(Statement("tensor"_id, "score"), scores.whole);
  slopes.others.emplace_back(Statement("tensor"_id, "scaled-dot"), scores.dot);
  return slopes;
}

// Without a rule for the slope, there may be one for the argument of its tanh.
Statement slope_difference(const std::vector<Quantity>& slopes) {
  if (const Statement rule = plain_rule("softcap-slope", slopes)) return rule;
  const auto argument = [](double slope) { return std::atanh(std::sqrt(std::clamp(1 - slope, 0.0, 1.0))); };
  std::vector<Quantity> arguments = slopes;
  for (Quantity& each : arguments) {
    for (double& value : each.right.values()) value = argument(value);
    std::erase_if(each.readings, [](const Reading& x) { return x.used < 0.05 || x.used > 0.9; });
    for (auto& [of, used, room] : each.readings) {
      room = argument(used - room) - argument(used + room);
      used = argument(used);
    }
    std::erase_if(each.others,
                  [](const auto& other) { return other.first != Statement("tensor"_id, "softcap"); });
  }
  const Statement rule = difference_rule("slope-argument", arguments);
  return rule.is("differs"_id) ? rule : difference("softcap-slope", slopes);
}

Diagnosis through_weights(std::span<const AttentionEvidence> pieces, const WeightReader& read) {
  std::vector<WeightReading> readings;
  for (const AttentionEvidence& piece : pieces) {
    if (std::optional<WeightReading> reading = read(piece)) readings.push_back(std::move(*reading));
  }
  return weight_difference(readings, read, Pass::kBackward);
}

Diagnosis weights_in_dv(Runner& runner, std::span<const AttentionEvidence> pieces) {
  const WeightReader read = [&](AttentionEvidence piece) -> std::optional<WeightReading> {
    const std::optional<Tensor<float>> shares =
        read_shares(runner, piece.subject, piece.problem, kDvIndex, 0);
    if (!shares) return std::nullopt;
    Tensor<double> weights(shares->shape());
    std::ranges::copy(shares->values(), weights.values().begin());
    return WeightReading(std::move(piece), weights);
  };
  Diagnosis found = through_weights(pieces, read);
  if (found.cause || found.lines.empty()) return found;
  // Without a rule, what was read counts as P only if it accounts for dV.
  const AttentionEvidence& piece = pieces.front();
  const std::optional<WeightReading> reading = read(piece);
  return reading && reading->accounts_for(piece.results.dv, Pass::kBackward) ? found : Diagnosis();
}

Statement delta_difference(const std::deque<ScoreGradients>& all) {
  std::vector<Quantity> deltas;
  for (const ScoreGradients& each : all) {
    if (std::optional<Quantity> found = each.deltas([](Index) { return 0; }))
      deltas.push_back(std::move(*found));
  }
  if (deltas.size() == all.size()) return difference("delta", deltas);
  const Case& c = all.front().probe.subject;
  std::vector<Quantity> of_pairs;
  for (const ScoreGradients& each : all) {
    if (c.dlse) of_pairs.push_back(each.deltas_of_pairs());
  }
  if (const Statement rule = plain_rule("delta", of_pairs)) return rule;
  const ShardPlan keys(c.kv_len, c.mesh, 1, c.shard_order);
  if (c.mesh > 1 && all.front().deltas([&](Index key) { return keys.locate(key).rank; }))
    return "delta-by-shard"_id;
  for (Index tile = 256; tile >= 16; tile /= 2) {
    if (all.front().deltas([=](Index key) { return key / tile; })) return {"delta-by-tile"_id, tile};
  }
  return {};
}

Diagnosis steps_of_score_gradient(Runner& runner, std::span<const AttentionEvidence> pieces, size_t output) {
  std::deque<ScoreGradients> all;
  for (const AttentionEvidence& piece : pieces) {
    if (!all.emplace_back(piece, 0).read(runner, output)) all.pop_back();
  }
  if (all.empty() || all.front().is_right()) return {};
  if (const Statement delta = delta_difference(all)) return delta;
  std::vector<Quantity> dps, deltas, gradients;
  for (const ScoreGradients& each : all) {
    dps.push_back(each.dps());
    deltas.push_back(each.deltas_of_pairs());
    gradients.push_back(each.score_gradients());
  }
  // A factor on all of dS could be one on any of its parts.
  const Statement on_whole = plain_rule("dS", gradients);
  if (on_whole.is("differs"_id) && !pieces.front().subject.softcap) return on_whole;
  // On huge values, a clamp looks like a factor of 0.
  const bool is_huge = pieces.front().subject.values == Values::kHuge;
  if (const auto gains = is_huge ? std::nullopt : read_gains(runner, pieces.front(), output)) {
    if (gains->first.problem.softcap && output != kDbiasIndex &&
        passes_after(runner, pieces.first(1), [](AttentionProblem& p) { p.softcap.reset(); })) {
      std::vector<Quantity> slopes;
      for (const AttentionEvidence& piece : pieces) {
        if (const auto more = read_gains(runner, piece, output))
          slopes.push_back(slopes_from(more->first, more->second));
      }
      return slope_difference(slopes);
    }
    const WeightReader read = [&](const AttentionEvidence& piece) -> std::optional<WeightReading> {
      auto factors = read_gains(runner, piece, output);
      if (!factors) return std::nullopt;
      WeightReading reading(std::move(factors->first), factors->second);
      for (Index n = 0; n < std::ssize(reading.used.values()); ++n)
        reading.used.values()[n] += reading.right(place_in(reading.used.shape(), n));
      reading.noise *= 2;
      return reading;
    };
    if (Diagnosis found = through_weights(pieces, read); found.cause) return found;
  }
  if (on_whole) return on_whole;
  if (const Statement rule = plain_rule("dP", dps)) return rule;
  if (const Statement rule = difference_rule("subtracted-from-dp", deltas); rule.is("differs"_id))
    return rule;
  if (const Statement rule = difference_rule("dS", gradients)) return rule;
  // What is added to the gradient afterwards is read as part of dS.
  const Statement example = difference("pair-term", gradients);
  return without_cause(example ? Statement("in-term-or-sum"_id, example) : example);
}

}  // namespace

Diagnosis read_gradient_steps_back(Runner& runner, std::span<const AttentionEvidence> pieces) {
  if (pieces.empty()) return {};
  const OutputSet wrong = wrong_outputs(pieces.front());
  const size_t output = wrong[kDvIndex]   ? kDvIndex
                        : wrong[kDqIndex] ? kDqIndex
                        : wrong[kDkIndex] ? kDkIndex
                                          : kDbiasIndex;
  // Finite numbers that are read back do not account for a NaN.
  if (has_nan(*each_output(pieces.front().results)[output])) return {};
  if (!wrong[output] || (output != kDvIndex && pieces.front().subject.head_dim < 3)) return {};
  Diagnosis found =
      output == kDvIndex ? weights_in_dv(runner, pieces) : steps_of_score_gradient(runner, pieces, output);
  if (found.lines.empty()) return found;
  found.lines.front() = {"read-from-gradient"_id, kOutputNames[output], found.lines.front()};
  if (found.cause) found.cause = found.lines.front();
  return found;
}

}  // namespace attncheck
