#include "fuzz/probe/regions.hpp"

#include <set>

#include "fuzz/judge/compare.hpp"

namespace attncheck {
namespace {

std::vector<Slice> slices_along(std::span<const Marks> pieces, size_t axis) {
  std::vector<Slice> slices;
  for (const auto& [extent, marks] : pieces) {
    // Each sequence has its own length.
    const bool by_sequence = extent.dims[axis] == Dim::kQueries || extent.dims[axis] == Dim::kKeys;
    Tensor<Mark> worst({1, 1, by_sequence ? marks.batch() : 1, extent.shape[axis]});
    for_each_row(marks.shape(), [&](Index b, Index h, Index i) {
      for (Index c = 0; c < marks.columns(); ++c) {
        Mark& mark = worst(0, 0, by_sequence ? b : 0, Shape{b, h, i, c}[axis]);
        mark = std::max(mark, marks(b, h, i, c));
      }
    });
    for (Index b = 0; b < worst.rows(); ++b) {
      const std::span row(worst.row(0, 0, b), static_cast<size_t>(extent.length(axis, b)));
      if (std::ranges::count(row, Mark::kWrong) == 0) continue;
      for (Index n = 0; n < std::ssize(row); ++n) {
        if (row[n] != Mark::kUntold)
          slices.push_back({&extent, b, n, std::ssize(row), row[n] == Mark::kWrong});
      }
    }
  }
  return slices;
}

}  // namespace

std::vector<SliceRule> slice_rules(const Extents& extent, size_t axis) {
  std::vector<SliceRule> rules;
  const auto add = [&](Statement which, const std::function<bool(const Slice&)>& holds,
                       Statement others = {}) {
    rules.push_back({std::move(which), holds});
    if (others) rules.push_back({std::move(others), std::not_fn(holds)});
  };
  const auto add_limit = [&](const Statement& name, const std::function<Index(const Slice&)>& limit) {
    add({"from-on"_id, name}, [=](const Slice& s) { return s.n >= limit(s); }, {"below"_id, name});
  };
  add(
      "at-the-start"_id, [](const Slice& s) { return s.n == 0; }, "after-the-first"_id);
  for (Index limit = 2; limit <= 1 << 16; limit *= 2)
    add_limit({"value"_id, limit}, [=](const Slice&) { return limit; });
  add(
      "at-the-end"_id, [](const Slice& s) { return s.n == s.length - 1; }, "before-the-last"_id);
  const std::vector<Amount> amounts = named_amounts(extent, axis);
  for (const Amount& amount : amounts)
    add_limit(amount.name, [in = amount.in](const Slice& s) { return in(*s.extent, s.b); });
  if (extent.dims[axis] == Dim::kHeads) {
    const auto place = [](const Slice& s, Index more) {
      return (s.n + more) % (s.extent->c.heads / s.extent->c.kv_heads);
    };
    add({"at-end-of-group"_id, "first"}, [=](const Slice& s) { return place(s, 0) == 0; },
        {"not-at-end-of-group"_id, "first"});
    add({"at-end-of-group"_id, "last"}, [=](const Slice& s) { return place(s, 1) == 0; },
        {"not-at-end-of-group"_id, "last"});
  }
  for (const auto& [tokens, member] : {std::pair{"queries", &Extents::q_lens}, {"keys", &Extents::kv_lens}}) {
    if (extent.dims[axis] != Dim::kBatch || extent.c.op != Op::kAttention) break;
    const auto own = [lengths = member](const Slice& s) { return std::span(s.extent->*lengths); };
    add({"that-are-idle"_id, tokens}, [=](const Slice& s) { return own(s)[s.n] == 0; });
    add({"with-one"_id, member == &Extents::q_lens ? "query" : "key"},
        [=](const Slice& s) { return own(s)[s.n] == 1; }, {"with-several"_id, tokens});
    add({"after-idle"_id, tokens},
        [=](const Slice& s) { return std::ranges::count(own(s).first(s.n), 0) > 0; });
    add({"shorter-than-longest"_id, tokens},
        [=](const Slice& s) { return own(s)[s.n] < std::ranges::max(own(s)); });
    for (Index tile = 16; tile <= 256; tile *= 2) {
      add({"fewer-tiles-than-longest"_id, tile, tokens}, [=](const Slice& s) {
        return ceil_div(own(s)[s.n], tile) < ceil_div(std::ranges::max(own(s)), tile);
      });
    }
  }
  if (extent.c.mesh > 1) {
    add({"after-last-multiple"_id, "mesh"},
        [](const Slice& s) { return s.n >= s.length / s.extent->c.mesh * s.extent->c.mesh; });
  }
  for (Index tile = 256; tile >= 2; tile /= 2) {
    add({"after-last-multiple"_id, tile}, [=](const Slice& s) { return s.n >= s.length / tile * tile; },
        {"in-whole-tiles"_id, tile});
    add({"in-last-tile"_id, tile}, [=](const Slice& s) { return s.n / tile == (s.length - 1) / tile; },
        {"before-last-tile"_id, tile});
    const size_t first_periodic = rules.size();
    add({"in-half-of-tile"_id, "second", tile}, [=](const Slice& s) { return s.n % tile >= tile / 2; },
        {"in-half-of-tile"_id, "first", tile});
    add({"at-end-of-tile"_id, "first", tile}, [=](const Slice& s) { return s.n % tile == 0; },
        {"not-at-end-of-tile"_id, "first", tile});
    add({"at-end-of-tile"_id, "last", tile}, [=](const Slice& s) { return s.n % tile == tile - 1; });
    for (SliceRule& rule : std::span(rules).subspan(first_periodic)) rule.period = tile;
    for (const Amount& amount : amounts) {
      add_limit({"rounded-up-to"_id, amount.name, tile},
                [=, in = amount.in](const Slice& s) { return round_up(in(*s.extent, s.b), tile); });
    }
    add({"under-earlier-tile"_id, tile}, [=](const Slice& s) {
      const Index earlier = s.b > 0 ? s.extent->length(axis, s.b - 1) : 0;
      return s.n < round_up(earlier, tile) - earlier;
    });
  }
  return rules;
}

Marks marks_of(const Case& c, size_t output, const Tensor<float>& got, const Expected& expected) {
  Marks found{{c, kOutputs[output].dims, got.shape()}, Tensor<Mark>(got.shape())};
  const bool has_nan = std::ranges::any_of(got.values(), [](float value) { return std::isnan(value); });
  for (size_t n = 0; n < got.values().size() && got.shape() == expected.exact.shape(); ++n) {
    const double exact = expected.exact.values()[n];
    // Many a mistake leaves a zero as it is, but none that gives NaN or writes nothing.
    const Shape at = place_in(got.shape(), static_cast<Index>(n));
    if (at[2] >= found.extent.length(2, found.extent.sequence_of(at)) && got.values()[n] == 0) continue;
    found.marks.values()[n] = !within_bound(got.values()[n], exact, expected.bound.values()[n]) ? Mark::kWrong
                              : exact != 0 || has_nan                                           ? Mark::kRight
                                                      : Mark::kUntold;
  }
  return found;
}

Statement region_along(std::span<const Marks> pieces, size_t axis) {
  const std::vector<Slice> slices = slices_along(pieces, axis);
  // A few right ones, in a case or two, lie in some region by chance.
  std::vector<const Extents*> with_right;
  for (const Slice& slice : slices) {
    if (!slice.is_wrong) with_right.push_back(slice.extent);
  }
  const size_t cases = std::set(with_right.begin(), with_right.end()).size();
  if (cases == 0 ||
      (cases < std::min<size_t>(pieces.size(), pieces.size() > 8 ? 3 : 2) && with_right.size() < 8))
    return {};
  for (const SliceRule& rule : slice_rules(*slices.front().extent, axis)) {
    if (std::ranges::all_of(slices, [&](const Slice& s) { return rule.holds(s) == s.is_wrong; }) &&
        std::ranges::any_of(slices, [&](const Slice& s) { return s.is_wrong && s.n >= rule.period; }))
      return {"those-which"_id, pieces.front().extent.axes[axis], rule.which};
  }
  return {};
}

Statement region_of(std::span<const Marks> pieces) {
  Statements parts;
  for (const size_t axis : {3, 2, 1, 0}) {
    if (Statement part = region_along(pieces, axis)) parts.push_back(std::move(part));
  }
  return parts.empty() ? Statement() : Statement("regions"_id, parts);
}

Statement in_region(const Statement& region, const Statement& mistake) {
  return region ? Statement("in-part-alone"_id, region, mistake) : Statement("in-wrong-elements"_id, mistake);
}

}  // namespace attncheck
