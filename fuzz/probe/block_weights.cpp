// Kernels weigh blocks of keys against each other when they rescale their sums, or merge partial results.
#include <numbers>
#include <numeric>
#include <ranges>
#include <set>

#include "fuzz/probe/locate.hpp"
#include "fuzz/probe/quantities.hpp"
#include "fuzz/probe/weight_differences.hpp"
#include "reference/shards.hpp"

namespace attncheck {
namespace {

// What one row sees of one block. The running values include it.
struct KeyBlock {
  double excess = NAN, scale = 1;
  Index start = 0, place = 0;
  double max = -kInfinity, sum = 0, count = 0;
  double running_max = 0, earlier_max = 0, later_max = 0, running_lse = 0, highest_lse = 0;
  // The log of its share in the end, if the LSE that is kept after each merge is the larger, the later or the
  // earlier.
  std::array<double, 3> share_if_kept{};

  double lse() const { return max + std::log(sum); }
};
using BlockRow = std::vector<KeyBlock>;  // in the order in which they are taken

void add_running_values(BlockRow& row) {
  std::erase_if(row, [](const KeyBlock& block) { return block.count == 0; });
  double max = -kInfinity, sum = 0, highest_lse = -kInfinity;
  for (KeyBlock& block : row) {
    block.highest_lse = highest_lse = std::max(highest_lse, block.lse());
    block.earlier_max = max > -kInfinity ? max : block.max;
    block.running_max = std::max(max, block.max);
    sum = sum * std::exp(max - block.running_max) + std::exp(block.lse() - block.running_max);
    max = block.running_max;
    block.running_lse = max + std::log(sum);
  }
  for (size_t way = 0; way < 3 && !row.empty(); ++way) {
    double kept = row[0].lse();
    for (size_t n = 1; n < row.size(); ++n) {
      const double gap = row[n].lse() - kept;
      for (size_t m = 0; m <= n; ++m) row[m].share_if_kept[way] -= std::log1p(std::exp(m < n ? gap : -gap));
      kept = std::array{std::max(kept, row[n].lse()), row[n].lse(), kept}[way];
    }
  }
  max = -kInfinity;
  for (auto block = row.rbegin(); block != row.rend(); ++block)
    block->later_max = max = std::max(max, block->max);
}

// Nothing unless the weights are right in proportion within each block. With `lanes`, the tiles are dealt to
// that many blocks in turn.
std::optional<std::vector<BlockRow>> rows_in_blocks(const WeightReading& reading, bool by_rank,
                                                    Index tile = 0, Index lanes = 0) {
  constexpr Index kFewestKeys = 4;
  const Case& c = reading.probe.subject;
  std::vector<std::set<Index>> starts = jumps_in(reading);
  for (std::set<Index>& own : starts) {
    for (Index key = tile; key > 0 && key < c.kv_len; key += tile) own.insert(key);
  }
  const ShardPlan queries(c.q_len, c.mesh, 1, c.shard_order), keys(c.kv_len, c.mesh, 1, c.shard_order);
  std::vector<BlockRow> rows;
  for (const auto& [b, h, i, zero] : reading.rows) {
    if (!by_rank && lanes == 0 && std::ssize(starts[b]) > 1 + c.kv_len / kFewestKeys) return std::nullopt;
    BlockRow& row = rows.emplace_back(static_cast<size_t>(by_rank     ? c.mesh
                                                          : lanes > 0 ? lanes
                                                                      : std::ssize(starts[b])));
    std::vector<Index> places;
    for (Index n = 0, place = -1; n < c.kv_len; ++n) {
      place = by_rank     ? (queries.locate(i).rank - keys.locate(n).rank + c.mesh) % c.mesh
              : lanes > 0 ? n / tile % lanes
                          : place + (starts[b].contains(n) ? 1 : 0);
      places.push_back(place);
      KeyBlock& block = row[place];
      block.scale = reading.probe.problem.scale;
      const double score = reading.scores.whole(b, h, i, n);
      if (score == -kInfinity) continue;
      if (score > block.max) block.excess = reading.excess({b, h, i, n});
      block.sum =
          block.sum * std::exp(std::min(0.0, block.max - score)) + std::exp(std::min(0.0, score - block.max));
      block.max = std::max(block.max, score);
      if (++block.count == 1) std::tie(block.start, block.place) = std::pair(n, place);
    }
    for (Shape at{b, h, i, 0}; at[3] < c.kv_len; ++at[3]) {
      const double excess = row[places[at[3]]].excess;
      if (!std::isnan(excess) && !reading.agrees(at, reading.right(at) + excess)) return std::nullopt;
    }
    add_running_values(row);
  }
  return rows;
}

class BlockLaws {
 public:
  BlockLaws(std::vector<BlockRow> rows, double noise) : rows_(std::move(rows)), noise_(noise) {}

  // How many blocks are weighed wrongly against their row's first.
  Index wrong_blocks() const {
    Index count = 0;
    for_each_step([&](const KeyBlock& first, const KeyBlock& block) {
      count += std::abs(block.excess - first.excess) > 4 * noise_ ? 1 : 0;
    });
    return count;
  }

  Statement law(Pass pass) const {
    using Block = const KeyBlock&;
    if (pass == Pass::kBackward)
      return fits([](Block x) { return x.lse(); }, -1) ? "weights-by-block-lse"_id : Statement();
    for (const Term max : {+[](Block x) { return x.running_max; }, +[](Block x) { return x.later_max; }}) {
      if (const std::optional<double> power = fitted_power(max)) return rescaled_with(*power);
    }
    if (fits([](Block x) { return x.lse() * (x.scale - 1); }, 1))
      return {"merged-wrongly"_id, Statement("times-the-scale"_id)};
    if (const std::optional<double> power = fitted_power([](Block x) { return x.lse(); }))
      return merged_with(*power);
    for (const auto& [which, lse] :
         {std::pair{"first-block"_id, +[](Block x) { return x.place == 0 ? x.lse() : 0; }},
          {"later-blocks"_id, +[](Block x) { return x.place > 0 ? x.lse() : 0; }}}) {
      if (const std::optional<double> power = fitted_power(lse))
        return {"in-part-alone"_id, Statement(which), merged_with(*power)};
    }
    const std::initializer_list<std::pair<StatementId, Term>> laws{
        {"blocks-keep-own-maximum"_id, [](Block x) { return -x.max; }},
        {"merged-by-maxima"_id, [](Block x) { return x.max - x.lse(); }},
        {"merged-by-counts"_id, [](Block x) { return std::log(x.count) - x.lse(); }},
        {"partials-not-divided"_id, [](Block x) { return x.lse() - x.max; }},
        {"merge-keeps-earlier"_id, [](Block x) { return -x.running_lse; }},
        {"merge-keeps-earlier-on-rise"_id, [](Block x) { return -x.highest_lse; }},
        {"merge-adds-whole-block"_id, [](Block x) { return x.running_lse - x.lse(); }},
        {"merge-keeps-larger-lse"_id, [](Block x) { return x.share_if_kept[0] - x.lse(); }},
        {"merge-keeps-later-lse"_id, [](Block x) { return x.share_if_kept[1] - x.lse(); }},
        {"merge-keeps-first-lse"_id, [](Block x) { return x.share_if_kept[2] - x.lse(); }},
        {"weights-from-earlier-maximum"_id, [](Block x) { return x.running_max - x.earlier_max; }},
        {"rescale-includes-block"_id, [](Block x) { return x.earlier_max - x.running_max; }},
        {"weights-from-block-maximum"_id, [](Block x) { return x.running_max - x.max; }}};
    const auto found = std::ranges::find_if(laws, [&](const auto& each) { return fits(each.second, 1); });
    return found != laws.end() ? found->first : Statement();
  }

  // The block that is weighed most wrongly against its row's first.
  Statement example() const {
    Statement found;
    double most = 0;
    for_each_step([&](const KeyBlock& first, const KeyBlock& block) {
      if (!(std::abs(block.excess - first.excess) > most)) return;
      most = std::abs(block.excess - first.excess);
      found = {"block-example"_id, block.start, std::exp(block.excess - first.excess), first.start};
    });
    return found;
  }

  // Whether the rows whose first block holds their maximum are right, and some are such.
  bool needs_a_rise() const {
    Index right = 0, wrong = 0;
    for (const BlockRow& row : rows_) {
      if (row.size() < 2 || row.front().max < row.front().later_max) continue;
      ++(std::ranges::any_of(row, [&](const KeyBlock& x) { return std::abs(x.excess) > 2 * noise_; })
             ? wrong
             : right);
    }
    return wrong == 0 && right >= 4;
  }

 private:
  using Term = double (*)(const KeyBlock&);

  template <class Visit>
  void for_each_step(const Visit& visit) const {
    for (const BlockRow& row : rows_) {
      for (size_t n = 1; n < row.size(); ++n) {
        if (!std::isnan(row[n].excess - row[0].excess)) visit(row[0], row[n]);
      }
    }
  }

  bool fits(Term term, double times) const {
    bool all = true;
    for_each_step([&](const KeyBlock& first, const KeyBlock& block) {
      all = all && std::abs(block.excess - first.excess - times * (term(block) - term(first))) <= 3 * noise_;
    });
    return all;
  }

  // The weights should follow exp(term) to the power of 1.
  std::optional<double> fitted_power(Term term) const {
    LeastSquares fit;
    for_each_step([&](const KeyBlock& first, const KeyBlock& block) {
      fit.add(block.excess - first.excess, term(block) - term(first), 1);
    });
    return fits(term, fit.multiple()) ? std::optional(1 + fit.multiple()) : std::nullopt;
  }

  static bool is_near(double power, double value) { return std::abs(power - value) < 0.02; }

  static Statement as_power(double power) {
    if (is_near(power, std::numbers::ln2)) return "with-exp2"_id;
    if (is_near(power, std::numbers::log2e)) return "with-log2e"_id;
    if (is_near(power, -1)) return "with-wrong-sign"_id;
    return is_near(power, 2) ? "twice-over"_id : Statement("with-exponent-times"_id, power);
  }

  Statement rescaled_with(double power) const {
    // The last block's weights are then right, if the row sum is.
    const bool sum_is_right = std::ranges::none_of(rows_, [&](const BlockRow& row) {
      return std::abs(std::ranges::max(row, {}, &KeyBlock::max).excess) > 2 * noise_;
    });
    const Statement what = sum_is_right ? "accumulator"_id : "accumulator-and-sum"_id;
    return is_near(power, 0) ? Statement("not-rescaled"_id, what)
                             : Statement("rescaled-wrongly"_id, what, as_power(power));
  }

  static Statement merged_with(double power) {
    return is_near(power, 0) ? "merged-equally"_id : Statement("merged-wrongly"_id, as_power(power));
  }

  std::vector<BlockRow> rows_;
  double noise_;
};

std::optional<BlockLaws> laws_in(std::span<const WeightReading> readings, bool by_rank, Index tile = 0,
                                 Index lanes = 0) {
  std::vector<BlockRow> rows;
  double noise = 0;
  for (const WeightReading& reading : readings) {
    std::optional<std::vector<BlockRow>> more = rows_in_blocks(reading, by_rank, tile, lanes);
    if (!more) return std::nullopt;
    std::ranges::move(*more, std::back_inserter(rows));
    noise = std::max(noise, reading.noise);
  }
  return BlockLaws(std::move(rows), noise);
}

// Only the last step stands between a row's last two blocks, so that step can be read by itself.
Statement last_step_rule(std::span<const WeightReading> readings, bool by_rank, Index tile) {
  std::vector<Quantity> exponents, weights, factors;
  for (const WeightReading& reading : readings) {
    const AttentionProblem& p = reading.probe.problem;
    const std::vector<BlockRow> rows =
        rows_in_blocks(reading, by_rank, tile).value_or(std::vector<BlockRow>());
    Quantity exponent(reading.probe.subject, kForEachQuery, Tensor<double>(p.lse_shape()));
    Quantity weight = exponent;
    Quantity factor(reading.probe.subject, kForEachQuery, Tensor<double>(p.lse_shape(), 1));
    Tensor<double> own = exponent.right, earlier = exponent.right, sum = factor.right;
    for (size_t n = 0; n < rows.size(); ++n) {
      if (rows[n].size() < 2) continue;
      const KeyBlock &last = rows[n].back(), &before = rows[n][rows[n].size() - 2];
      const Shape& at = reading.rows[n];
      const Index offset = exponent.extent.offset_of(at);
      const double step = exponent.right.values()[offset] = before.running_max - last.running_max;
      const double share = weight.right.values()[offset] = std::exp(last.lse() - last.running_lse);
      own.values()[offset] = last.lse();
      earlier.values()[offset] = before.running_lse;
      sum.values()[offset] = std::exp(before.running_lse - before.running_max);
      if (const double more = before.excess - last.excess; !std::isnan(more)) {
        exponent.readings.push_back({{at}, step + more, 2 * reading.noise});
        factor.readings.push_back({{at}, std::exp(more), 2 * reading.noise * std::exp(more)});
      }
      if (const double used = share * std::exp(last.excess); !std::isnan(used))
        weight.readings.push_back({{at}, used, used * reading.noise});
    }
    exponent.beside({"tensor"_id, "scale"}, [&](const Shape&) { return p.scale; });
    exponent.beside_scales(p);
    weight.others.emplace_back(Statement("tensor"_id, "block_lse"), std::move(own));
    weight.others.emplace_back(Statement("tensor"_id, "earlier_lse"), std::move(earlier));
    factor.others = exponent.others;
    factor.others.emplace_back("row-sum-so-far"_id, std::move(sum));
    factors.push_back(std::move(factor));
    exponents.push_back(std::move(exponent));
    weights.push_back(std::move(weight));
  }
  for (const auto rule : {plain_rule, difference_rule}) {
    for (const auto& [name, all] : {std::pair{"earlier-blocks", &factors},
                                    {"rescale-exponent", &exponents},
                                    {"last-block-weight", &weights}}) {
      if (Statement found = rule(name, *all); found && !found.is("in-wrong-elements"_id)) return found;
    }
  }
  // In some rows alone, a fitted number would fit many a mistake.
  const Statement partial = plain_rule("rescale-exponent", exponents);
  return partial == in_region({}, {"differs"_id, "rescale-exponent", Statement("taken-to-be"_id, 0)})
             ? partial
             : Statement();
}

// Lanes and warps take the keys in turn, and each has its own sums.
Diagnosis lane_difference(std::span<const WeightReading> readings, Pass pass) {
  const Index keys = std::ranges::max(
      readings | std::views::transform([](const WeightReading& each) { return each.used.columns(); }));
  for (const Index lanes : {2, 4, 8}) {
    for (Index tile = 1; 2 * tile * lanes < keys; tile *= 2) {
      const std::optional<BlockLaws> laws = laws_in(readings, false, tile, lanes);
      if (!laws || laws->wrong_blocks() < kSeveralRows) continue;
      const Statement law = laws->law(pass);
      Diagnosis found = law ? law : "wrong-rescale"_id;
      found.lines.emplace_back("blocks-in-turn"_id, tile, lanes);
      return found;
    }
  }
  return {};
}

Index common_tile(std::span<const WeightReading> readings) {
  Index tile = 0;
  for (const WeightReading& reading : readings) {
    for (const std::set<Index>& starts : jumps_in(reading))
      tile = std::accumulate(starts.begin(), starts.end(), tile, std::gcd<Index, Index>);
  }
  return tile;
}

// Of the longest sequence that has several.
std::pair<Index, Statement> starts_of(const WeightReading& reading) {
  const std::vector<std::set<Index>> starts = jumps_in(reading);
  std::pair<Index, Statement> found;
  for (Index b = 0; b < std::ssize(starts); ++b) {
    if (const Index length = reading.probe.problem.kv_len(b); starts[b].size() > 1 && length > found.first)
      found = {length, indices_on("key", starts[b])};
  }
  return found;
}

}  // namespace

std::vector<std::set<Index>> jumps_in(const WeightReading& reading) {
  std::vector<std::set<Index>> starts(static_cast<size_t>(reading.used.batch()), {0});
  for (const auto& [b, h, i, zero] : reading.rows) {
    for (Index n = 1; n < reading.used.columns(); ++n) {
      if (std::abs(reading.excess({b, h, i, n}) - reading.excess({b, h, i, n - 1})) > 2 * reading.noise)
        starts[b].insert(n);
    }
  }
  return starts;
}

Statement block_starts(const WeightReading& reading) {
  return rows_in_blocks(reading, false) ? starts_of(reading).second : Statement();
}

Diagnosis block_difference(std::span<const WeightReading> readings, Pass pass) {
  if (Diagnosis lanes = lane_difference(readings, pass); lanes.cause) return lanes;
  for (const bool by_rank : {true, false}) {
    if (by_rank && readings.front().probe.subject.mesh == 1) continue;
    const Index tile = by_rank || common_tile(readings) < 16 ? 0 : common_tile(readings);
    // An edge between weights that are too small to read shows only in other cases.
    std::optional<BlockLaws> read = laws_in(readings, by_rank);
    if (!read && tile > 0) read = laws_in(readings, by_rank, tile);
    const auto [length, starts] = starts_of(readings.front());
    if (!read || !starts) continue;
    const BlockLaws& laws = *read;
    const Statement blocks =
        by_rank ? "blocks-are-shards"_id : Statement("blocks-start-at"_id, length, starts);
    Statement law = laws.wrong_blocks() >= kSeveralRows ? laws.law(pass) : Statement();
    // Two blocks that are weighed rightly against each other look like one.
    if (const auto tiled = law || tile == 0 ? std::nullopt : laws_in(readings, by_rank, tile);
        tiled && tiled->wrong_blocks() >= kSeveralRows)
      law = tiled->law(pass);
    if (!law && pass == Pass::kForward) law = last_step_rule(readings, by_rank, tile);
    Diagnosis found = law;
    if (!law)
      found.lines.emplace_back(pass == Pass::kForward && laws.needs_a_rise() ? "wrong-after-rise"_id
                                                                             : "wrong-rescale"_id);
    found.lines.push_back(law ? blocks : Statement("together"_id, Statements{blocks, laws.example()}));
    return found;
  }
  return {};
}

}  // namespace attncheck
