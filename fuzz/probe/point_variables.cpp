// The named numbers that a formula for a reading can be made of.
#include "fuzz/probe/evidence.hpp"
#include "fuzz/probe/points.hpp"
#include "reference/shards.hpp"

namespace attncheck {

std::vector<std::pair<Statement, PointValue>> others_of(std::span<const Quantity> pieces) {
  // The first piece may lack what only larger ones have.
  const Quantity& richest =
      *std::ranges::max_element(pieces, {}, [](const Quantity& each) { return each.others.size(); });
  std::vector<std::pair<Statement, PointValue>> list;
  for (const auto& [name, ignored] : richest.others) {
    std::vector<const Tensor<double>*> values;
    for (const Quantity& piece : pieces) {
      const auto found = std::ranges::find(piece.others, name, &std::pair<Statement, Tensor<double>>::first);
      values.push_back(found != piece.others.end() ? &found->second : &piece.right);
    }
    list.emplace_back(name, [=](const Point& point) { return values[point.piece]->values()[point.offset]; });
  }
  return list;
}

std::vector<Variable> variables_of(std::span<const Quantity> pieces, const std::vector<Point>& points,
                                   Numbers numbers) {
  std::vector<Variable> list;
  for (const auto& [name, value] : others_of(pieces)) {
    if (!name.is("tensor"_id) || (numbers == Numbers::kWhole && name == Statement("tensor"_id, "scale")))
      continue;
    list.push_back({{"term"_id, std::get<std::string>(name.parameters.front())},
                    [&points, other = value](size_t n) { return other(points[n]); }});
  }
  for (size_t axis = 0; axis < Shape().size() && numbers == Numbers::kWhole; ++axis) {
    list.push_back({{"value"_id, pieces.front().extent.axes[axis]},
                    [&points, axis](size_t n) { return static_cast<double>(points[n].reading->of.at[axis]); },
                    unit_of(pieces.front().extent.dims[axis])});
  }
  const auto add = [&](const char* name, Unit unit, Index (*of)(const Extents&, const Access&),
                       bool applies = true) {
    if (numbers == Numbers::kWhole && applies)
      list.push_back({{"value"_id, name},
                      [pieces, &points, of](size_t n) {
                        return static_cast<double>(of(pieces[points[n].piece].extent, points[n].reading->of));
                      },
                      unit});
  };
  const Extents& first = pieces.front().extent;
  const bool has_channels = first.dims[3] == Dim::kChannels || first.dims[3] == Dim::kValueChannels;
  add(
      "(q_len - row)", Unit::kTokens,
      [](const Extents& e, const Access& of) { return e.length(2, e.sequence_of(of.at)) - of.at[2]; },
      first.dims[2] == Dim::kQueries);
  const bool of_queries = first.c.op == Op::kAttention && first.dims[2] == Dim::kQueries;
  add(
      "(row + kv_len - q_len)", Unit::kTokens,
      [](const Extents& e, const Access& of) {
        const Index b = e.sequence_of(of.at);
        return of.at[2] + e.kv_lens[b] - e.q_lens[b];
      },
      of_queries && first.c.causal_align != CausalAlign::kTopLeft);
  add(
      "rank", Unit::kRanks,
      [](const Extents& e, const Access& of) {
        return ShardPlan(e.shape[2], e.c.mesh, 1, e.c.shard_order).locate(of.at[2]).rank;
      },
      first.c.mesh > 1 && is_of_tokens(first.dims[2]));
  add("query", Unit::kTokens, [](const Extents&, const Access& of) { return of.query; });
  add(
      "(head * channels + channel)", Unit::kChannels,
      [](const Extents& e, const Access& of) { return of.at[1] * e.shape[3] + of.at[3]; }, has_channels);
  add("(batch * heads + head)", Unit::kHeads,
      [](const Extents& e, const Access& of) { return of.at[0] * e.shape[1] + of.at[1]; });
  const bool by_token = first.c.op != Op::kAttention && first.dims[2] == Dim::kQueries;
  add(
      "(token * heads + head)", Unit::kAny,
      [](const Extents& e, const Access& of) {
        return (of.at[0] * e.shape[2] + of.at[2]) * e.shape[1] + of.at[1];
      },
      by_token);
  add(
      "(tokens * heads)", Unit::kAny,
      [](const Extents& e, const Access&) { return e.shape[0] * e.shape[1] * e.shape[2]; }, by_token);
  add(
      "pair", Unit::kChannels,
      [](const Extents& e, const Access& of) {
        return e.c.pairing == Pairing::kSplit ? of.at[3] % (e.c.rotary_channels() / 2) : of.at[3] / 2;
      },
      has_channels && first.c.op == Op::kRopeQk);
  add(
      "(head * pairs + pair)", Unit::kAny,
      [](const Extents& e, const Access& of) {
        const Index pairs = e.c.rotary_channels() / 2;
        return of.at[1] * pairs + (e.c.pairing == Pairing::kSplit ? of.at[3] % pairs : of.at[3] / 2);
      },
      has_channels && first.c.op == Op::kRopeQk);
  add(
      "pairs", Unit::kChannels, [](const Extents& e, const Access&) { return e.c.rotary_channels() / 2; },
      first.c.op == Op::kRopeQk);
  add(
      "side_of_pair", Unit::kAny,
      [](const Extents& e, const Access& of) {
        return e.c.pairing == Pairing::kSplit ? of.at[3] / (e.c.rotary_channels() / 2) : of.at[3] % 2;
      },
      has_channels && first.c.op == Op::kRopeQk);
  for (const CallSize& size : call_sizes(numbers)) {
    list.push_back({{"value"_id, size.name},
                    [pieces, &points, size](size_t n) {
                      const Extents& extent = pieces[points[n].piece].extent;
                      return size.in(extent, extent.sequence_of(points[n].reading->of.at));
                    },
                    size.unit,
                    size.is_tile});
  }
  return list;
}

}  // namespace attncheck
