#include "fuzz/probe/weight_differences.hpp"

#include <numeric>
#include <ranges>

#include "fuzz/case/feature.hpp"
#include "fuzz/probe/hypotheses.hpp"
#include "fuzz/probe/pair_rules.hpp"
#include "fuzz/probe/quantities.hpp"
#include "fuzz/probe/readback.hpp"
#include "fuzz/runner/appending.hpp"

namespace attncheck {
namespace {

// FP16 and FP8 hold smaller weights too coarsely.
double least_log_weight(const AttentionEvidence& piece) {
  const bool has_range = piece.problem.dtype != DType::kFp16 && !piece.problem.q_dtype &&
                         piece.conventions.model.precision == Precision{};
  return has_range ? -40 : -9.5;
}

// The logarithms of the weights under a mistake, if it left the row's LSE as it is.
std::optional<Tensor<double>> weights_under(const Mistake& mistake, const WeightReading& reading) {
  AttentionProblem other = reading.probe.problem;
  mistake.change(other);
  // Weights say nothing of a mistake in V.
  const AttentionProblem& own = reading.probe.problem;
  if (other.k.shape() != own.k.shape() || !std::ranges::equal(other.v.values(), own.v.values(), are_alike))
    return std::nullopt;
  Tensor<double> scores = scores_of(other).whole;
  for (const auto& [b, h, i, zero] : reading.rows) {
    for (Index n = 0; n < scores.columns(); ++n) scores(b, h, i, n) -= reading.scores.lse(b, h, i, 0);
  }
  return scores;
}

// A mistake in the scores leaves a softmax, whose weights add up to 1 with what joins the row sum.
bool is_normalised(const WeightReading& reading, const Shape& row, double shift) {
  double used = 0, right = 0;
  for (Shape at = row; at[3] < reading.used.columns(); ++at[3]) {
    used += std::exp(reading.used(at[0], at[1], at[2], at[3]));
    right += std::exp(reading.right(at));
  }
  return std::abs(used + std::max(0.0, 1 - right) * std::exp(std::min(shift, 20.0)) - 1) <=
         4 * reading.noise + 0x1p-9;
}

// Nothing unless each pair has either its right weight or the mistaken one.
std::optional<Tensor<Mark>> pairs_with(const Mistake& mistake, const WeightReading& reading, Pass pass) {
  const std::optional<Tensor<double>> mistaken = weights_under(mistake, reading);
  if (!mistaken) return std::nullopt;
  Tensor<Mark> marks(mistaken->shape());
  const Index keys = marks.columns();
  for (const auto& [b, h, i, zero] : reading.rows) {
    const double* const used = reading.used.row(b, h, i);
    const Index top =
        std::max_element(used, used + keys, [](double x, double y) { return std::isnan(x) || x < y; }) - used;
    if (std::isnan(used[top])) continue;
    std::vector<std::vector<Mark>> choices;
    for (const double shift :
         {used[top] - reading.right({b, h, i, top}), used[top] - (*mistaken)(b, h, i, top)}) {
      std::vector<Mark> row;
      for (Index n = 0; n < keys && std::isfinite(shift); ++n) {
        const double right = reading.right({b, h, i, n}) + shift, other = (*mistaken)(b, h, i, n) + shift;
        const bool is_right = reading.agrees({b, h, i, n}, right),
                   is_other = reading.agrees({b, h, i, n}, other);
        if (!is_right && !is_other) break;
        const bool tells = is_right != is_other && !(std::abs(right - other) < 6 * reading.noise);
        row.push_back(!tells ? Mark::kUntold : is_right ? Mark::kRight : Mark::kWrong);
      }
      const bool has_right_lse = pass == Pass::kForward ? is_normalised(reading, {b, h, i, 0}, shift)
                                                        : std::abs(shift) <= 2 * reading.noise;
      if (std::ssize(row) == keys && has_right_lse) choices.push_back(std::move(row));
    }
    if (choices.empty()) return std::nullopt;
    if (choices.front() == choices.back()) std::ranges::copy(choices.front(), marks.row(b, h, i));
  }
  return marks;
}

Statement for_pairs(std::span<const MarkedPairs> marked, const Statement& what) {
  const PairRule rule = rule_for_pairs(marked);
  if (rule.clauses.empty()) return rule.is_exact ? what : Statement("on-some-pairs"_id, what);
  return {rule.is_exact ? "on-pairs-where"_id : "on-some-pairs-where"_id, rule.clauses, what};
}

// Some pairs are left out or added twice, after the weights have been normalised.
Statement miscounted_pairs(std::span<const WeightReading> readings, Pass pass) {
  for (const Index times : {0, 2}) {
    std::vector<MarkedPairs> marked;
    bool fits = true;
    for (const WeightReading& reading : readings) {
      Tensor<Mark>& marks =
          marked.emplace_back(MarkedPairs{&reading.probe, Tensor<Mark>(reading.used.shape())}).marks;
      for (Shape at : reading.rows) {
        for (; at[3] < marks.columns() && fits; ++at[3]) {
          const bool is_right = reading.agrees(at, reading.right(at)),
                     is_other = reading.agrees(at, reading.right(at) + std::log(times));
          fits = is_right || is_other;
          if (is_right != is_other)
            marks(at[0], at[1], at[2], at[3]) = is_right ? Mark::kRight : Mark::kWrong;
        }
      }
    }
    // A row that is lost as a whole tells nothing of its row sum.
    const auto is_wrong_in_part = [&](const Shape& at) {
      const std::span row(marked.front().marks.row(at[0], at[1], at[2]),
                          static_cast<size_t>(marked.front().marks.columns()));
      return std::ranges::count(row, Mark::kWrong) > 0 && std::ranges::count(row, Mark::kRight) > 0;
    };
    if (fits && std::ranges::count(marked.front().marks.values(), Mark::kWrong) >= kSeveralRows &&
        (pass == Pass::kBackward || times > 0 ||
         std::ranges::any_of(readings.front().rows, is_wrong_in_part)))
      return for_pairs(marked, pass == Pass::kForward
                                   ? times == 0 ? "pair-left-out"_id : "pair-added-twice"_id
                               : times == 0 ? "share-left-out"_id
                                            : "share-added-twice"_id);
  }
  return {};
}

Quantity weights_in(const WeightReading& reading) {
  Quantity weights(reading.probe.subject, kForEachPair, tabulated(reading.used.shape(), [&](const Shape& at) {
                     return std::exp(reading.right(at));
                   }));
  weights.pairs_of = &reading.probe;
  for (Shape at : reading.rows) {
    for (; at[3] < reading.used.columns(); ++at[3]) {
      const double used = std::exp(reading.used(at[0], at[1], at[2], at[3]));
      if (!std::isnan(used)) weights.readings.push_back({{at, at[2]}, used, reading.noise * used + 1e-6});
    }
  }
  const Tensor<double>& tanh = reading.scores.tanh;
  if (reading.probe.problem.softcap)
    weights.beside({"tensor"_id, "softcap-slope"},
                   [&](const Shape& at) { return 1 - std::pow(tanh(at[0], at[1], at[2], at[3]), 2); });
  weights.beside({"tensor"_id, "lse"},
                 [&](const Shape& at) { return reading.scores.lse(at[0], at[1], at[2], 0); });
  const Tensor<double> rest = tabulated(
      reading.scores.lse.shape(), [&](const Shape& at) { return 1 - total_weight(reading.scores, at); });
  weights.beside("weight-beside-keys"_id, [&](const Shape& at) { return rest(at[0], at[1], at[2], 0); });
  weights.others.emplace_back(Statement("tensor"_id, "score"), reading.scores.whole);
  weights.beside_scales(reading.probe.problem);
  return weights;
}

// From a row's highest score on, each weight is exp(score - maximum) times one factor.
Statement rounded_weights(std::span<const WeightReading> readings) {
  std::vector<Quantity> all;
  for (const WeightReading& reading : readings) {
    Quantity& terms =
        all.emplace_back(reading.probe.subject, kForEachPair, Tensor<double>(reading.used.shape()));
    for (const auto& [b, h, i, zero] : reading.rows) {
      const double* const row = reading.scores.whole.row(b, h, i);
      const Index keys = reading.used.columns(), top = std::max_element(row, row + keys) - row;
      for (Index n = top + 1; n < keys; ++n) {
        const double right = terms.right(b, h, i, n) = std::exp(row[n] - row[top]);
        const double more = reading.excess({b, h, i, n}) - reading.excess({b, h, i, top});
        if (!std::isnan(more))
          terms.readings.push_back({{{b, h, i, n}, i}, right * std::exp(more), right * reading.noise});
      }
    }
  }
  for (const auto& [type, name] : kNarrowTypes) {
    Index wrong = 0, others = 0;
    for (const Quantity& terms : all) {
      for (const auto& [of, used, room] : terms.readings) {
        const double right = terms.right.values()[terms.extent.offset_of(of.at)];
        wrong += std::abs(used - right) > 2 * room ? 1 : 0;
        others += std::abs(used - round_to(type, static_cast<float>(used))) > room ||
                          std::abs(used - right) > 2 * rounding_error(type, right) + room
                      ? 1
                      : 0;
      }
    }
    if (wrong >= 4 * kSeveralRows && others == 0) return {"weights-narrowed"_id, name};
  }
  return {};
}

Statement misplaced_weights(std::span<const WeightReading> readings, decltype(plain_rule)* rule) {
  std::vector<Quantity> all;
  for (const WeightReading& reading : readings.first(std::min<size_t>(readings.size(), 6)))
    all.push_back(weights_in(reading));
  return rule("weight", all);
}

Statement mistake_on_some_pairs(std::span<const WeightReading> readings, Pass pass) {
  for (const Mistake& mistake : usual_mistakes(readings.front().probe.subject)) {
    std::vector<MarkedPairs> marked;
    Index struck = 0;
    for (const WeightReading& reading : readings) {
      std::optional<Tensor<Mark>> marks = pairs_with(mistake, reading, pass);
      if (!marks) break;
      struck += std::ranges::count(marks->values(), Mark::kWrong);
      marked.push_back({&reading.probe, std::move(*marks)});
    }
    if (marked.size() < readings.size() || struck < kSeveralRows) continue;
    return for_pairs(marked, with_remedy(mistake.family ? mistake.family : mistake.what, ""));
  }
  return {};
}

// With that feature alone in the scores, or with q.k alone. The others stay, so that the kernel takes the
// same path.
AttentionEvidence with_term_alone(AttentionEvidence piece, const Feature* kept) {
  for (const Feature* feature : features()) {
    if (feature->kind != Feature::Kind::kWeights || feature == kept || feature->name == "scale") continue;
    feature->operands.empty() ? feature->turn_off(piece.problem) : feature->make_neutral(piece.problem);
  }
  if (kept != nullptr && !kept->operands.empty()) std::ranges::fill(piece.problem.q.values(), 0.0F);
  if (!piece.problem.softcap) piece.subject.softcap.reset();
  return piece;
}

// Weights tell only the differences of a row's scores, so the score that is nearest to 0 is taken to be
// right.
Quantity term_in(const WeightReading& reading) {
  const AttentionProblem& p = reading.probe.problem;
  Quantity term(reading.probe.subject, kForEachPair, reading.scores.whole);
  for (const auto& [b, h, i, zero] : reading.rows) {
    const auto size = [&, row = Shape{b, h, i, 0}](Index n) {
      return std::isnan(reading.excess({row[0], row[1], row[2], n}))
                 ? kInfinity
                 : std::abs(term.right(row[0], row[1], row[2], n));
    };
    Index anchor = 0;
    for (Index n = 0; n < p.k.rows() && term.right(b, h, i, 0) != 0; ++n)
      anchor = size(n) < size(anchor) ? n : anchor;
    for (Index n = 0; n < p.k.rows() && size(anchor) < 0.02; ++n) {
      const double more = reading.excess({b, h, i, n}) - reading.excess({b, h, i, anchor});
      if (!std::isnan(more))
        term.readings.push_back(
            {{{b, h, i, n}, i}, term.right(b, h, i, n) + more, 2 * reading.noise + 4 * size(anchor)});
    }
  }
  term.beside({"tensor"_id, "scale"}, [&](const Shape&) { return p.scale; });
  for (Index tile = 16; tile < p.k.rows() && tile <= 128; tile *= 2) {
    Tensor<double> sums(term.right.shape());
    for (const auto& [b, h, i, zero] : reading.rows) {
      for (Index n = tile; n < p.k.rows(); ++n)
        sums(b, h, i, n) = sums(b, h, i, n - tile) + reading.scores.dot(b, h, i, n - tile);
    }
    term.others.emplace_back(Statement("earlier-tiles-sum"_id, tile), std::move(sums));
  }
  if (p.softcap) {
    const auto dot = [&](const Shape& at) { return reading.scores.dot(at[0], at[1], at[2], at[3]); };
    term.beside({"tensor"_id, "softcap"}, [&](const Shape&) { return *p.softcap; });
    term.beside("uncapped-score"_id, dot);
    term.beside("tanh-undivided"_id, [&](const Shape& at) { return *p.softcap * std::tanh(dot(at)); });
  }
  for (const auto& [scale_name, scales] :
       {std::pair{"q_scale", &p.q_scale}, {"k_scale", &p.k_scale}, {"v_scale", &p.v_scale}}) {
    if (scales->empty()) continue;
    const bool of_keys = scales != &p.q_scale;
    term.beside({"tensor"_id, scale_name}, [&, &each = *scales](const Shape& at) {
      return each(at[0], of_keys ? at[1] / p.group() : at[1], at[of_keys ? 3 : 2] % each.rows(), 0);
    });
  }
  if (p.softcap)
    term.beside({"tensor"_id, "scaled-dot"},
                [&](const Shape& at) { return reading.scores.dot(at[0], at[1], at[2], at[3]); });
  return term;
}

// Two keys of one row, whose scores lie wrongly to each other.
Statement score_example(const WeightReading& reading) {
  for (const auto& [b, h, i, zero] : reading.rows) {
    Index first = -1;
    for (Index n = 0; n < reading.used.columns(); ++n) {
      if (std::isnan(reading.excess({b, h, i, n}))) continue;
      first = first < 0 ? n : first;
      const double right = reading.right({b, h, i, n}) - reading.right({b, h, i, first});
      const double used = reading.used(b, h, i, n) - reading.used(b, h, i, first);
      if (std::abs(used - right) > 8 * reading.noise) return {"score-gap"_id, i, n, first, used, right};
    }
  }
  return {};
}

Diagnosis term_difference(std::span<const WeightReading> readings, const WeightReader& read, Pass pass) {
  const AttentionEvidence& piece = readings.front().probe;
  std::vector<const Feature*> terms;
  std::ranges::copy_if(features(), std::back_inserter(terms), [&](const Feature* feature) {
    // One that only joins the row sum has no term in a key's score.
    const bool is_of_pairs =
        feature->operands.empty() || feature->uses_positions() || feature->operands[0].dims == kForEachPair;
    return feature->kind == Feature::Kind::kWeights && feature->name != "scale" && is_of_pairs &&
           feature->is_used(piece.subject);
  });
  const auto term_rule = [&](std::string_view name, const Feature* kept) {
    std::vector<Quantity> all;
    for (const WeightReading& reading : readings) {
      AttentionEvidence probe = with_term_alone(reading.probe, kept);
      // So that each row that sees key 0 has a score of 0 to go by.
      Tensor<float>& k = probe.problem.k;
      for_each_row({k.batch(), k.heads(), 1, 1},
                   [&](Index b, Index h, Index) { std::fill_n(k.row(b, h, 0), k.columns(), 0.0F); });
      const std::optional<WeightReading> alone = read(std::move(probe));
      if (alone) all.push_back(term_in(*alone));
    }
    const Statement rule = difference_rule(name, all);
    return rule ? rule : pattern_of_error(name, all);
  };
  const std::optional<WeightReading> dots =
      terms.empty() ? readings.front() : read(with_term_alone(piece, nullptr));
  if (!dots) return {};
  if (!dots->is_right()) {
    if (Diagnosis blocks = block_difference(readings, pass); !blocks.lines.empty()) return blocks;
    // What is wrong with equal scores too is not q.k.
    const std::optional<WeightReading> level =
        read({piece.subject, with_equal_scores(piece.problem), piece.conventions, {}, {}});
    if (!level || !level->is_right()) return {};
    if (const Statement rule = term_rule("dot", nullptr)) return rule;
    const Statement example = score_example(*dots);
    return without_cause(example ? Statement("term-wrong"_id, "dot", example) : Statement());
  }
  for (const Feature* feature : terms) {
    const std::optional<WeightReading> alone = read(with_term_alone(piece, feature));
    if (!alone || alone->is_right()) continue;
    if (const Statement rule = term_rule(feature->operands.empty() ? "capped-score" : feature->name, feature))
      return rule;
    if (const Statement starts = block_starts(*alone))
      return without_cause({"term-off-by-block"_id, feature->name, starts});
    if (const Statement example = score_example(*alone))
      return without_cause({"term-wrong"_id, feature->name, example});
  }
  if (Diagnosis blocks = block_difference(readings, pass); !blocks.lines.empty()) return blocks;
  Statements names{{"tensor"_id, "dot"}};
  for (const Feature* feature : terms) names.emplace_back("tensor"_id, feature->name);
  return without_cause(score_example(readings.front()) ? Statement("terms-interfere"_id, names)
                                                       : Statement());
}

}  // namespace

double readback_noise(const AttentionEvidence& piece) {
  const double unit = unit_roundoff(piece.problem.dtype);
  return piece.conventions.model.precision == Precision{} ? 2.1 * unit + 0x1p-14
                                                          : 8 * std::max(unit, 0x1p-11);
}

WeightReading::WeightReading(AttentionEvidence inputs, const Tensor<double>& weights)
    : probe(std::move(inputs)),
      scores(scores_of(probe.problem)),
      used(weights),
      noise(readback_noise(probe)) {
  for (double& weight : used.values()) weight = weight < 0 ? kInfinity : std::log(weight);
  for_each_row(used.shape(), [&](Index b, Index h, Index i) {
    const double top =
        *std::max_element(scores.whole.row(b, h, i), scores.whole.row(b, h, i) + used.columns());
    if (top == -kInfinity) return;
    rows.push_back({b, h, i, 0});
    noise = std::max(noise, readback_noise(probe) + 0x1p-18 * std::abs(top));
  });
}

double WeightReading::right(const Shape& at) const {
  return scores.whole(at[0], at[1], at[2], at[3]) - scores.lse(at[0], at[1], at[2], 0);
}

bool WeightReading::agrees(const Shape& at, double log_weight) const {
  const double own = used(at[0], at[1], at[2], at[3]);
  return std::isnan(own) || std::max(own, log_weight) < least_log_weight(probe) + 1 ||
         std::abs(own - log_weight) <= 2 * noise;
}

double WeightReading::excess(const Shape& at) const {
  const double own = used(at[0], at[1], at[2], at[3]);
  return own > least_log_weight(probe) && own < kInfinity && right(at) > least_log_weight(probe)
             ? own - right(at)
             : NAN;
}

bool WeightReading::is_right() const {
  return std::ranges::all_of(rows, [&](Shape at) {
    while (at[3] < used.columns() && agrees(at, right(at))) ++at[3];
    return at[3] == used.columns();
  });
}

bool WeightReading::accounts_for(const Tensor<float>& result, Pass pass) const {
  const AttentionProblem& p = probe.problem;
  const bool forward = pass == Pass::kForward;
  Tensor<double> sums(result.shape()), sizes = sums;
  for (const auto& [b, h, i, zero] : rows) {
    for (Index n = 0; n < used.columns(); ++n) {
      const double weight = std::exp(used(b, h, i, n));
      if (!std::isfinite(weight)) return false;
      const float* const factors = forward ? p.v.row(b, h / p.group(), n) : p.d_out.row(b, h, i);
      const Index first =
          offset_in(sums.shape(), forward ? Shape{b, h, i, 0} : Shape{b, h / p.group(), n, 0});
      for (Index c = 0; c < result.columns() && weight > 0; ++c) {
        sums.values()[first + c] += weight * factors[c];
        sizes.values()[first + c] += weight * std::abs(factors[c]);
      }
    }
  }
  return std::ranges::none_of(std::views::iota(size_t{0}, sums.values().size()), [&](size_t n) {
    return sizes.values()[n] > 0 &&
           std::abs(result.values()[n] - sums.values()[n]) > 4 * noise * sizes.values()[n] + 0x1p-12;
  });
}

Diagnosis weight_difference(std::span<const WeightReading> readings, const WeightReader& read, Pass pass) {
  if (readings.empty() || readings.front().is_right()) return {};
  Diagnosis normaliser = normaliser_difference(readings, pass);
  if (!normaliser.lines.empty()) return normaliser;
  if (const Statement counted = miscounted_pairs(readings, pass)) return counted;
  if (const Statement rounded = pass == Pass::kForward ? rounded_weights(readings) : Statement())
    return rounded;
  if (const Statement mistake = mistake_on_some_pairs(readings, pass)) return mistake;
  // In the backward pass nothing normalises them, so a factor on each shows as it is.
  if (const Statement factor =
          pass == Pass::kBackward ? misplaced_weights(readings, plain_rule) : Statement();
      factor.is("differs"_id))
    return factor;
  const Diagnosis term = term_difference(readings, read, pass);
  const Statement misplaced = term.cause ? Statement() : misplaced_weights(readings, difference_rule);
  if (misplaced || !term.lines.empty() || pass == Pass::kForward) return misplaced ? misplaced : term;
  return without_cause(misplaced_weights(readings.first(1), difference));
}

}  // namespace attncheck
