// What each row's weights were divided by: the row sum, or in the backward pass exp(LSE).
#include <numbers>

#include "fuzz/case/feature.hpp"
#include "fuzz/probe/quantities.hpp"
#include "fuzz/probe/weight_differences.hpp"
#include "reference/shards.hpp"

namespace attncheck {
namespace {

class Normalisers {
 public:
  explicit Normalisers(const WeightReading& reading)
      : reading_(reading), c_(reading.probe.subject), p_(reading.probe.problem), top_(p_.lse_shape()) {
    for_each_row(top_.shape(), [&](Index b, Index h, Index i) {
      top_(b, h, i, 0) = std::ranges::max(scores({b, h, i, 0}));
    });
    terms_ = tabulated(reading.used.shape(),
                       [&](const Shape& at) { return std::exp(scores(at)[at[3]] - top(at)); });
  }

  // Returns whether each row's weights are off by one factor.
  bool read() {
    for (Shape at : reading_.rows) {
      const std::span row = scores(at);
      const double excess =
          reading_.excess({at[0], at[1], at[2], std::ranges::max_element(row) - row.begin()});
      if (std::isnan(excess)) continue;
      excesses_.emplace_back(at, excess);
      for (; at[3] < std::ssize(row); ++at[3]) {
        if (!reading_.agrees(at, reading_.right(at) + excess)) return false;
      }
    }
    return 2 * excesses_.size() > reading_.rows.size();
  }

  Quantity lse() const {
    Quantity found(c_, kForEachQuery, reading_.scores.lse);
    for (const auto& [at, excess] : excesses_)
      found.readings.push_back({{at}, whole(at) - excess, reading_.noise});
    found.beside({"tensor"_id, "row-maximum"}, [&](const Shape& at) { return top(at); });
    found.beside({"tensor"_id, "log-of-sum"}, [&](const Shape& at) { return whole(at) - top(at); });
    found.beside({"tensor"_id, "scale"}, [&](const Shape&) { return p_.scale; });
    found.beside_scales(p_);
    for (const auto& [name, part] : parts())
      found.beside({"lse-over"_id, name},
                   [&, &sum = part](const Shape& at) { return top(at) + std::log(sum(at)); });
    return found;
  }

  // Beside the largest of the keys' scores.
  Quantity row_sum() const {
    Quantity found(c_, kForEachQuery, filled([&](const Shape& at) { return std::exp(whole(at) - top(at)); }));
    for (const auto& [at, excess] : excesses_) {
      const double used = std::exp(whole(at) - excess - top(at));
      found.readings.push_back({{at}, used, used * reading_.noise});
    }
    for (const auto& [name, part] : parts()) found.beside({"sum-over"_id, name}, part);
    found.beside("count-of-keys"_id, [&](const Shape& at) {
      return static_cast<double>(
          std::ranges::count_if(scores(at), [](double score) { return score > -kInfinity; }));
    });
    found.beside_scales(p_);
    found.beside("exp-of-maximum"_id, [&](const Shape& at) { return std::exp(top(at)); });
    const Tensor<double> unmasked = unmasked_scores(p_).lse;
    found.beside("sum-with-hidden"_id,
                 [&](const Shape& at) { return std::exp(unmasked(at[0], at[1], at[2], 0) - top(at)); });
    if (p_.v_scale.rows() > 1) {
      found.beside("sum-with-v-scale"_id, sum_with([&](const Shape& at) {
                     return p_.v_scale(at[0], at[1] / p_.group(), at[3] % p_.v_scale.rows(), 0);
                   }));
    }
    for (Index tile = 16; tile <= 256; tile *= 2) {
      found.beside({"first-sum-starts-at-1"_id, tile},
                   [&](const Shape& at) { return std::exp(first_maximum(at, tile) - top(at)); });
      if (p_.softcap) {
        found.beside({"capped-padding"_id, tile}, [&](const Shape& at) {
          return static_cast<double>(round_up(p_.kv_len(at[0]), tile) - p_.kv_len(at[0])) *
                 std::exp(-*p_.softcap - top(at));
        });
      }
      if (tile >= c_.kv_len) continue;
      found.beside({"sum-not-rescaled"_id, tile}, [&](const Shape& at) {
        const std::span row = scores(at);
        double most = -kInfinity, sum = 0;
        for (Index n = 0; n < std::ssize(row); ++n) {
          if (n % tile == 0)
            most = std::max(most, std::ranges::max(row.subspan(n, std::min(tile, std::ssize(row) - n))));
          sum += most > -kInfinity ? std::exp(row[n] - most) : 0;
        }
        return sum;
      });
    }
    return found;
  }

  // What the keys weigh together. A factor on a row of out shows in that, whichever step it comes from.
  Quantity total() const {
    Quantity found(c_, kForEachQuery,
                   filled([&](const Shape& at) { return total_weight(reading_.scores, at); }));
    for (const auto& [at, excess] : excesses_) {
      const double used = found.right(at[0], at[1], at[2], 0) * std::exp(excess);
      found.readings.push_back({{at}, used, used * reading_.noise});
    }
    found.beside("weight-beside-keys"_id,
                 [&](const Shape& at) { return 1 - found.right(at[0], at[1], at[2], 0); });
    return found;
  }

  // The logit with which a feature joins the row sum alone, if one does.
  std::optional<std::pair<std::string_view, Quantity>> joining_logit() const {
    const auto keys = sum_with([](const Shape&) { return 1.0; });
    const auto logit = [&](const Shape& at, double lse) {
      return top(at) + std::log(std::exp(lse - top(at)) - keys(at));
    };
    for (const Feature* feature : features()) {
      if (feature->kind != Feature::Kind::kWeights || !feature->is_used(c_) || feature->operands.empty())
        continue;
      AttentionProblem without = p_;
      feature->turn_off(without);
      const auto are_close = [](double x, double y) { return x == y || std::abs(x - y) < 1e-9; };
      if (!std::ranges::equal(scores_of(without).whole.values(), reading_.scores.whole.values(), are_close))
        continue;
      Quantity found(c_, kForEachQuery, filled([&](const Shape& at) { return logit(at, whole(at)); }));
      for (const auto& [at, excess] : excesses_) {
        const double used = logit(at, whole(at) - excess),
                     room = reading_.noise * std::exp(whole(at) - excess - used);
        if (room < 0.2) found.readings.push_back({{at}, used, 1.2 * room});
        // No logit makes the sum smaller than that of the keys.
        if (keys(at) > std::exp(whole(at) - excess - top(at) + 3 * reading_.noise))
          found.readings.push_back({{at}, NAN, 0});
      }
      found.beside({"tensor"_id, "row-maximum"}, [&](const Shape& at) { return top(at); });
      found.beside({"tensor"_id, "scale"}, [&](const Shape&) { return p_.scale; });
      found.beside_scales(p_);
      for (Index tile = 16; tile <= 256; tile *= 2) {
        found.beside({"rise-after-first-tile"_id, tile}, [&](const Shape& at) {
          const double own = found.right(at[0], at[1], at[2], 0);
          return std::fmax(top(at), own) - std::fmax(first_maximum(at, tile), own);
        });
      }
      if (p_.softcap) found.beside({"tensor"_id, "softcap"}, [&](const Shape&) { return *p_.softcap; });
      return std::pair(feature->name, std::move(found));
    }
    return std::nullopt;
  }

  // Whether the weights are too large by just as much as that logit raises the maximum.
  bool misses_rescale_at(const Quantity& logits) const {
    return std::ranges::all_of(excesses_, [&](const auto& row) {
      const Shape& at = row.first;
      return std::abs(row.second - std::fmax(0, logits.right(at[0], at[1], at[2], 0) - top(at))) <=
             2 * reading_.noise;
    });
  }

 private:
  using ForRow = std::function<double(const Shape&)>;

  std::span<const double> scores(const Shape& at) const {
    return {reading_.scores.whole.row(at[0], at[1], at[2]), static_cast<size_t>(p_.k.rows())};
  }
  double top(const Shape& at) const { return top_(at[0], at[1], at[2], 0); }
  double whole(const Shape& at) const { return reading_.scores.lse(at[0], at[1], at[2], 0); }

  // Of the first tile in which the row sees a key.
  double first_maximum(const Shape& at, Index tile) const {
    const std::span row = scores(at);
    double most = -kInfinity;
    for (Index first = 0; first < std::ssize(row) && most == -kInfinity; first += tile)
      most = std::ranges::max(row.subspan(first, std::min(tile, std::ssize(row) - first)));
    return most;
  }

  Tensor<double> filled(const ForRow& value) const {
    Tensor<double> values(top_.shape());
    for (const Shape& at : reading_.rows) values(at[0], at[1], at[2], 0) = value(at);
    return values;
  }

  ForRow sum_with(const std::function<double(const Shape& pair)>& factor) const {
    return [=, this](Shape at) {
      const double* const row = terms_.row(at[0], at[1], at[2]);
      double sum = 0;
      for (; at[3] < terms_.columns(); ++at[3]) sum += row[at[3]] > 0 ? factor(at) * row[at[3]] : 0;
      return sum;
    };
  }

  // Row sums over some of the keys.
  std::vector<std::pair<Statement, ForRow>> parts() const {
    std::vector<std::pair<Statement, ForRow>> list;
    const auto add = [&](const Statement& which, const std::function<bool(const Shape&)>& counts) {
      list.emplace_back(Statement("those-which"_id, "key", which), sum_with(counts));
    };
    const auto last_seen = [this](const Shape& at) {
      Index n = p_.k.rows() - 1;
      while (n > 0 && scores(at)[n] == -kInfinity) --n;
      return n;
    };
    const Tensor<double> ends = filled(last_seen);
    for (Index tile = 256; tile >= 2; tile /= 2) {
      const auto last_tile = [=](const Shape& at) {
        return static_cast<Index>(ends(at[0], at[1], at[2], 0)) / tile;
      };
      add({"in-half-of-tile"_id, "first", tile}, [=](const Shape& at) { return at[3] % tile < tile / 2; });
      add({"in-half-of-tile"_id, "second", tile}, [=](const Shape& at) { return at[3] % tile >= tile / 2; });
      for (const Index lanes : {4, 8, 32}) {
        if (tile >= lanes)
          add({"in-first-lane"_id, tile / lanes, tile},
              [=](const Shape& at) { return at[3] % tile < tile / lanes; });
      }
      if (tile < 16) continue;
      add({"in-whole-tiles"_id, tile},
          [=, this](const Shape& at) { return at[3] < p_.kv_len(at[0]) / tile * tile; });
      add({"below"_id, Statement("value"_id, tile)}, [=](const Shape& at) { return at[3] < tile; });
      add({"in-last-tile"_id, tile}, [=](const Shape& at) { return at[3] / tile == last_tile(at); });
      add({"before-last-tile"_id, tile}, [=](const Shape& at) { return at[3] / tile < last_tile(at); });
    }
    const Extents extents(c_, kForEachPair, reading_.used.shape());
    const auto cached = [this](const Shape& at) { return at[3] < p_.kv_len(at[0]) - p_.q_len(at[0]); };
    list.emplace_back("earlier-keys"_id, sum_with(cached));
    list.emplace_back("own-keys"_id, sum_with(std::not_fn(cached)));
    for (const Amount& length : split_lengths()) {
      const Tensor<double> lengths =
          filled([&](const Shape& at) { return static_cast<double>(length.in(extents, at[0])); });
      const auto split_of = [=](const Shape& at, double key) {
        return std::floor(key / lengths(at[0], at[1], at[2], 0));
      };
      add({"in-split"_id, "first", length.name},
          [=](const Shape& at) { return split_of(at, static_cast<double>(at[3])) == 0; });
      add({"in-split"_id, "last", length.name}, [=](const Shape& at) {
        return split_of(at, static_cast<double>(at[3])) == split_of(at, ends(at[0], at[1], at[2], 0));
      });
    }
    if (c_.mesh > 1) {
      const ShardPlan queries(c_.q_len, c_.mesh, 1, c_.shard_order),
          keys(c_.kv_len, c_.mesh, 1, c_.shard_order);
      add("on-own-rank"_id,
          [=](const Shape& at) { return keys.locate(at[3]).rank == queries.locate(at[2]).rank; });
    }
    return list;
  }

  const WeightReading& reading_;
  const Case& c_;
  const AttentionProblem& p_;
  Tensor<double> top_, terms_;
  std::vector<std::pair<Shape, double>> excesses_;
};

}  // namespace

Diagnosis normaliser_difference(std::span<const WeightReading> readings, Pass pass) {
  const bool forward = pass == Pass::kForward;
  std::vector<Quantity> whole, logits, totals;
  std::string_view feature;
  bool misses_rescale = forward;
  for (const WeightReading& reading : readings) {
    Normalisers normalisers(reading);
    if (!normalisers.read()) return {};
    whole.push_back(forward ? normalisers.row_sum() : normalisers.lse());
    totals.push_back(normalisers.total());
    if (auto joining = normalisers.joining_logit()) {
      feature = joining->first;
      misses_rescale = misses_rescale && normalisers.misses_rescale_at(joining->second);
      logits.push_back(std::move(joining->second));
    }
  }
  const char* const name = forward ? "row-sum" : "lse";
  const bool has_logits = logits.size() == whole.size();
  if (has_logits && misses_rescale) return Statement("not-rescaled-for"_id, feature);
  if (const Statement rule = has_logits ? plain_rule(feature, logits) : Statement()) {
    // Weights tell only how it lies to the scores.
    const Statement& how = std::get<Statements>(rule.parameters.back()).front();
    Diagnosis found = rule;
    if (how.is("too-small-by"_id) || how.is("too-large-by"_id)) {
      Statement opposite{how.is("too-small-by"_id) ? "too-large-by"_id : "too-small-by"_id};
      opposite.parameters = how.parameters;
      found.lines = {{"either"_id, rule}, {"or"_id, Statement("differs"_id, "every-score", opposite)}};
    }
    return found;
  }
  if (const Statement rule = plain_rule(name, whole)) return rule;
  if (const Statement rule = has_logits ? plain_rule("total-weight", totals) : Statement()) return rule;
  if (const Statement rule = has_logits ? difference_rule(feature, logits) : Statement()) return rule;
  if (const Statement rule = difference_rule(name, whole)) return rule;
  // Only a rule tells the divisor from a factor that comes later.
  const Statement example = difference("total-weight", totals);
  return without_cause(example ? Statement("in-proportion"_id, name, example) : example);
}

Diagnosis returned_lse_difference(std::span<const AttentionEvidence> pieces) {
  std::vector<WeightReading> readings;
  std::vector<Quantity> returned;
  for (const AttentionEvidence& piece : pieces) {
    if (piece.results.lse.empty() || !wrong_outputs(piece)[kLseIndex]) continue;
    const Scores scores = scores_of(piece.problem);
    const double unit = piece.conventions.lse_in_base_2 ? std::numbers::ln2 : 1;
    // The weights that would follow from it.
    readings.emplace_back(piece, tabulated(scores.whole.shape(), [&](const Shape& at) {
                            const double more = piece.results.lse(at[0], at[1], at[2], 0) -
                                                piece.expected.lse.exact(at[0], at[1], at[2], 0);
                            return std::exp(scores.whole(at[0], at[1], at[2], at[3]) -
                                            scores.lse(at[0], at[1], at[2], 0) - unit * more);
                          }));
    Quantity& lse = returned.emplace_back(Normalisers(readings.back()).lse());
    for (const auto& [b, h, i, zero] : readings.back().rows) {
      if (i < piece.problem.q_len(b) && !std::isnan(piece.results.lse(b, h, i, 0)))
        lse.readings.push_back({{{b, h, i, 0}},
                                unit * piece.results.lse(b, h, i, 0),
                                4 * piece.expected.lse.bound(b, h, i, 0) +
                                    0x1p-18 * std::min(1e9F, std::abs(piece.results.lse(b, h, i, 0)))});
    }
  }
  Statement found = readings.empty() ? Statement() : normaliser_difference(readings, Pass::kBackward).cause;
  // Those weights cannot hold an LSE that is far off.
  if (!found) found = difference_rule("lse", returned);
  return found ? Statement("in-returned-lse"_id, found) : found;
}

}  // namespace attncheck
