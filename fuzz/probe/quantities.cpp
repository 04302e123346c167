#include "fuzz/probe/quantities.hpp"

#include <numeric>
#include <set>

#include "fuzz/probe/evidence.hpp"
#include "fuzz/probe/pair_rules.hpp"
#include "fuzz/probe/points.hpp"

namespace attncheck {
namespace {

class Differences {
 public:
  Differences(std::string_view name, std::span<const Quantity> pieces) : name_(name), pieces_(pieces) {
    for (size_t piece = 0; piece < pieces.size(); ++piece) {
      for (const Reading& reading : pieces[piece].readings) {
        const Index offset = pieces[piece].extent.offset_of(reading.of.at);
        const Point point{piece, &reading, offset, pieces[piece].right.values()[offset]};
        (point.is_off_by(1) ? wrong_ : right_).push_back(point);
      }
    }
  }

  Statement rule(bool of_offsets, bool tries_formulas = true) const {
    constexpr size_t kFewestValues = 3;
    std::set<double> values;
    for (auto point = wrong_.begin(); point != wrong_.end() && values.size() < 4 * kFewestValues; ++point) {
      // A factor that should be 1, or a term that should be 0, has no other right value.
      if (point->is_off_by(3))
        values.insert(point->right == 1 || point->right == 0
                          ? static_cast<double>(point->offset * pieces_.size() + point->piece)
                          : point->right);
    }
    if (values.size() < kFewestValues) return {};
    std::vector<PointRule> rules = of_offsets ? std::vector<PointRule>() : value_rules(pieces_, wrong_);
    std::ranges::move(other_elements(), std::back_inserter(rules));
    std::erase_if(rules, [&](const PointRule& each) { return !std::ranges::all_of(wrong_, each.fits); });
    std::vector<const PointRule*> whole;
    for (auto each = rules.begin(); each != rules.end() && whole.size() < 2; ++each) {
      const bool is_rival =
          whole.empty() || (each->is_named && whole.front()->is_named &&
                            each->how.id == whole.front()->how.id && each->how != whole.front()->how);
      if (is_rival && std::ranges::all_of(right_, each->fits)) whole.push_back(&*each);
    }
    if (whole.size() == 2)
      return {"differs"_id, name_, Statement("or-alike"_id, whole[0]->how, whole[1]->how)};
    if (whole.size() == 1) return {"differs"_id, name_, whole[0]->how};
    if (!rules.empty() && values.size() >= 3 * kFewestValues) {
      if (const Statement part = region(rules.front().fits))
        return in_region(part, {"differs"_id, name_, rules.front().how});
    }
    const bool has_rule = !rules.empty() && values.size() >= 3 * kFewestValues;
    std::vector<Point> all = wrong_;
    all.insert(all.end(), right_.begin(), right_.end());
    if (const Statement how = tries_formulas ? formula(all, of_offsets) : Statement())
      return {"differs"_id, name_, how};
    const Statement how = has_rule                            ? rules.front().how
                          : tries_formulas && !right_.empty() ? formula(wrong_, of_offsets)
                                                              : Statement();
    const Statement part = how && !has_rule ? region() : Statement();
    // Some formula fits a few readings that nothing else sets apart.
    constexpr size_t kFewestWithoutRegion = 200;
    return has_rule || part || (how && wrong_.size() >= kFewestWithoutRegion)
               ? in_region(part, {"differs"_id, name_, how})
               : Statement();
  }

  // Saturation or a skipped tile may spare a few values from a rule that all the others follow.
  Statement rule_for_most() const {
    constexpr size_t kFewestClear = 200;
    std::vector<Point> clear;
    std::ranges::copy_if(wrong_, std::back_inserter(clear),
                         [](const Point& point) { return point.is_off_by(8); });
    if (clear.size() < kFewestClear) return {};
    for (const PointRule& each : value_rules(pieces_, wrong_)) {
      const bool is_limit = each.how.is("at-most"_id) || each.how.is("no-less-than"_id);
      if (each.is_named && !is_limit && 4 * std::ranges::count_if(clear, each.fits) >= 3 * std::ssize(clear))
        return {"in-most-wrong-elements"_id, Statement("differs"_id, name_, each.how)};
    }
    return {};
  }

  Statement example(bool of_offsets) const {
    const auto shown = std::ranges::find_if(
        wrong_, [&](const Point& point) { return of_offsets ? point.used() >= 0 : point.is_off_by(8); });
    if (wrong_.empty() || (of_offsets && shown == wrong_.end())) return {};
    const Point& point = shown != wrong_.end() ? *shown : wrong_.front();
    const Extents& extent = pieces_[point.piece].extent;
    const Statement at = extent.named(point.reading->of.at);
    const StatementId digits = std::abs(point.used() / point.right - 1) < 0.02 ? "value"_id : "about"_id;
    const Statement how =
        of_offsets
            ? Statement("taken-from"_id, at, extent.named(place_in(extent.shape, std::lround(point.used()))))
            : Statement("in-place-of"_id, Statement(digits, point.used()), Statement(digits, point.right),
                        at);
    const Statement found{"differs"_id, name_, how}, part = region();
    return part ? in_region(part, found) : found;
  }

  // Where several are stored in one place, any of them may be the last.
  Statement misplacing() const {
    // Values that are nearly right would fit a rule that moves none of them.
    if (std::ranges::count_if(wrong_, [](const Point& point) { return point.is_off_by(4); }) <
        4 * kSeveralRows)
      return {};
    for (const Misindexing& each : misindexings(largest_extent(pieces_))) {
      const auto fits = [&](const Quantity& piece) {
        const std::vector<Index> places = sources_under(each, piece.extent);
        std::vector<const Reading*> at(piece.right.values().size());
        for (const Reading& reading : piece.readings) at[piece.extent.offset_of(reading.of.at)] = &reading;
        for (Index n = 0; n < std::ssize(at); ++n) {
          const Index place = places.empty() ? n : places[n];
          if (place >= 0 && at[place] != nullptr && has_value_of(&piece - pieces_.data(), n, *at[place]))
            at[place] = nullptr;
        }
        return std::ranges::count(at, nullptr) == std::ssize(at);
      };
      if (!each.follows_query && std::ranges::all_of(pieces_, fits))
        return {"stored-wrongly"_id, name_, each.how};
    }
    return {};
  }

  // The right readings that a mistake would leave as they are tell nothing of where it is made.
  Statement region(const std::function<bool(const Point&)>& is_untold = {}) const {
    // A few readings lie in some region by chance.
    if (std::ssize(wrong_) < kSeveralRows) return {};
    std::vector<Point> points = wrong_;
    std::ranges::copy_if(right_, std::back_inserter(points), [&](const Point& point) {
      return is_untold ? !is_untold(point) : point.right != 0;
    });
    std::vector<Marks> marks;
    for (const Quantity& piece : pieces_) marks.push_back({piece.extent, Tensor<Mark>(piece.extent.shape)});
    for (size_t n = points.size(); n-- > 0;)
      marks[points[n].piece].marks.values()[points[n].offset] =
          n < wrong_.size() ? Mark::kWrong : Mark::kRight;
    Statement part = region_of(marks);
    if (!part) part = by_comparisons(points);
    if (part || pieces_.front().pairs_of == nullptr) return part;
    std::vector<MarkedPairs> pairs;
    pairs.reserve(marks.size());
    for (size_t n = 0; n < marks.size(); ++n)
      pairs.push_back({pieces_[n].pairs_of, std::move(marks[n].marks)});
    const PairRule rule = rule_for_pairs(pairs);
    return rule.is_exact && !rule.clauses.empty() ? Statement("pairs-where"_id, rule.clauses) : Statement();
  }

  // The wrong points come first. Without any, it takes all.
  Statement by_comparisons(std::vector<Point> points = {}) const {
    if (points.empty()) {
      points = wrong_;
      points.insert(points.end(), right_.begin(), right_.end());
    }
    std::vector<Measurement> measurements;
    measurements.reserve(points.size());
    for (size_t n = 0; n < points.size(); ++n)
      measurements.push_back({points[n].piece, n < wrong_.size() ? 1.0 : 0.0, 0, 0});
    const Statements clauses = condition_for(variables_of(pieces_, points, Numbers::kWhole), measurements);
    return clauses.empty() ? Statement() : Statement("those-where"_id, clauses);
  }

 private:
  // Some rule fits where only an index or two are taken for others.
  bool has_several_moves(const std::function<std::optional<Index>(const Point&)>& source) const {
    std::set<std::array<Index, 3>> moves;
    for (auto point = wrong_.begin(); point != wrong_.end() && moves.size() < 3; ++point) {
      const Shape& own = point->reading->of.at;
      const Shape from = place_in(pieces_[point->piece].extent.shape, source(*point).value_or(point->offset));
      for (Index axis = 0; axis < std::ssize(own); ++axis) {
        if (from[axis] != own[axis]) moves.insert({axis, own[axis], from[axis]});
      }
    }
    return moves.size() > 2;
  }

  bool has_value_of(size_t piece, Index element, const Reading& reading) const {
    const double value = pieces_[piece].right.values()[element];
    const Tensor<double>& bounds = pieces_[piece].bounds;
    return reading.used == value ||
           std::abs(reading.used - value) <=
               2 * std::max(reading.room, bounds.empty() ? 0 : bounds.values()[element]);
  }

  std::vector<PointRule> other_elements() const {
    std::vector<PointRule> rules;
    for (Misindexing& each : misindexings(largest_extent(pieces_))) {
      // What lies outside the tensor is anyone's guess, so most readings must come from inside.
      const auto source = [this,
                           offset = std::move(each.offset)](const Point& point) -> std::optional<Index> {
        const Index at = offset(pieces_[point.piece].extent, point.reading->of);
        return at >= 0 && at < std::ssize(pieces_[point.piece].right.values()) ? std::optional(at)
                                                                               : std::nullopt;
      };
      const auto fits = [=, this](const Point& point) {
        const std::optional<Index> at = source(point);
        return !at || has_value_of(point.piece, *at, *point.reading);
      };
      const auto is_clear = [](const Point& point) { return point.is_off_by(3); };
      if (std::ranges::all_of(wrong_, fits) &&
          3 * std::ranges::count_if(wrong_,
                                    [&](const Point& point) {
                                      return is_clear(point) && source(point) && point.used() != -1;
                                    }) >=
              std::ranges::count_if(wrong_, is_clear))
        if (has_several_moves(source))
          rules.push_back({{"indexed-wrongly"_id, each.how}, fits, !each.is_constant});
    }
    return rules;
  }

  // The readings of another element are those of its index along each axis.
  Statement formula(const std::vector<Point>& all, bool of_offsets) const {
    if (!of_offsets) {
      const bool is_whole = std::ranges::all_of(all, [](const Point& point) {
        return point.right == std::round(point.right) &&
               std::abs(point.used() - std::round(point.used())) <= point.reading->room;
      });
      const Numbers numbers = is_whole ? Numbers::kWhole : Numbers::kReal;
      std::vector<Point> points = all;
      std::erase_if(points, [&](const Point& point) { return !std::isfinite(room_of(point) + point.right); });
      std::vector<Measurement> measurements;
      measurements.reserve(points.size());
      for (const Point& point : points)
        measurements.push_back(
            {point.piece, point.right, point.used() - room_of(point), point.used() + room_of(point)});
      std::vector<Variable> named = variables_of(pieces_, points, numbers);
      named.insert(named.begin(),
                   {{"value"_id, "x"}, [&](size_t n) { return points[n].right; }, pieces_.front().unit});
      const Statement found = formula_for(named, measurements, numbers);
      return found ? Statement("given-by"_id, found) : found;
    }
    std::vector<Point> points = all;
    std::erase_if(points, [](const Point& point) { return point.used() < 0; });
    Statements parts;
    for (size_t axis = 0; axis < Shape().size(); ++axis) {
      std::vector<Measurement> measurements;
      for (const Point& point : points) {
        const auto used =
            static_cast<double>(place_in(pieces_[point.piece].extent.shape, std::lround(point.used()))[axis]);
        measurements.push_back(
            {point.piece, static_cast<double>(point.reading->of.at[axis]), used - 0.25, used + 0.25});
      }
      if (std::ranges::none_of(measurements, &Measurement::is_wrong)) continue;
      const Statement found =
          formula_for(variables_of(pieces_, points, Numbers::kWhole), measurements, Numbers::kWhole);
      if (!found) return {};
      parts.emplace_back("index-given-by"_id, pieces_.front().extent.axes[axis], found);
    }
    return parts.empty() ? Statement() : Statement("indexed-wrongly"_id, parts);
  }

  // A factor on a result is one on its errors too, and cannot be told where the result is no more than those.
  double room_of(const Point& point) const {
    const double room = point.reading->room;
    if (!point.is_off_by(1)) return room;
    if (!pieces_.front().room_follows_value) return 1.5 * room;
    return std::abs(point.right) > 3 * room ? 1.5 * room * std::abs(point.used() / point.right) : kInfinity;
  }

  std::string_view name_;
  std::span<const Quantity> pieces_;
  std::vector<Point> wrong_, right_;
};

}  // namespace

Tensor<double> tabulated(const Shape& shape, const std::function<double(const Shape&)>& value) {
  Tensor<double> values(shape);
  for_each_row(shape, [&](Index b, Index h, Index i) {
    for (Index c = 0; c < values.columns(); ++c) values(b, h, i, c) = value({b, h, i, c});
  });
  return values;
}

void Quantity::beside(Statement name, const std::function<double(const Shape&)>& value) {
  others.emplace_back(std::move(name), tabulated(right.shape(), value));
}

void Quantity::beside_scales(const AttentionProblem& p) {
  for (const auto& [name, scales] :
       {std::pair{"v_scale", &p.v_scale}, {"k_scale", &p.k_scale}, {"q_scale", &p.q_scale}}) {
    if (scales->rows() != 1 || (scales->heads() > 1 && extent.dims[1] != Dim::kHeads)) continue;
    const Index group = scales == &p.q_scale ? 1 : p.group();
    beside({"tensor"_id, name},
           [=, &each = *scales](const Shape& at) { return each(at[0], at[1] / group, 0, 0); });
  }
}

Extents largest_extent(std::span<const Quantity> pieces) {
  Extents largest = pieces.back().extent;
  for (const Quantity& piece : pieces) {
    std::ranges::transform(largest.shape, piece.extent.shape, largest.shape.begin(),
                           [](Index one, Index other) { return std::max(one, other); });
  }
  return largest;
}

Quantity result_quantity(const Case& c, size_t output, const Tensor<float>& got, const Expected& expected) {
  Quantity found(c, kOutputs[output].dims, expected.exact);
  found.bounds = expected.bound;
  found.room_follows_value = output != kLseIndex;
  for (Index n = 0; n < std::ssize(got.values()) && got.shape() == expected.exact.shape(); ++n) {
    const Shape at = place_in(got.shape(), n);
    const double used = got.values()[n], bound = expected.bound.values()[n];
    const double rounding = output == kLseIndex ? 0 : unit_roundoff(c.dtype) * std::abs(used);
    if (has_bound(bound) && std::isfinite(used) && at[2] < found.extent.length(2, at[0]))
      found.readings.push_back({{at}, used, bound + 2 * rounding});
  }
  return found;
}

Quantity offset_quantity(const Case& c, const Dims& dims, const Shape& shape) {
  Tensor<double> offsets(shape);
  std::iota(offsets.values().begin(), offsets.values().end(), 0.0);
  return {c, dims, std::move(offsets)};
}

Statement difference_rule(std::string_view name, std::span<const Quantity> pieces) {
  return Differences(name, pieces).rule(false);
}

Statement plain_rule(std::string_view name, std::span<const Quantity> pieces) {
  return Differences(name, pieces).rule(false, false);
}

Statement difference(std::string_view name, std::span<const Quantity> pieces) {
  const Differences differences(name, pieces);
  Statement found = differences.rule(false);
  if (!found) found = pattern_of_error(name, pieces);
  if (!found) found = differences.rule_for_most();
  return found ? found : differences.example(false);
}

Statement misplacing_rule(std::string_view name, std::span<const Quantity> pieces) {
  return Differences(name, pieces).misplacing();
}

Statement region_of_wrong(std::span<const Quantity> pieces) { return Differences("", pieces).region(); }

Statement region_by_comparisons(std::span<const Marks> pieces) {
  for (const bool by_row : {true, false}) {
    std::vector<Quantity> all;
    for (const auto& [extent, marks] : pieces) {
      Dims dims = extent.dims;
      if (by_row) dims[3] = Dim::kNone;
      Quantity& flags = all.emplace_back(extent.c, dims, Tensor<double>(marks.shape(), 1));
      flags.extent.axes = extent.axes;
      const Index width = by_row ? marks.columns() : 1;
      for (Index n = 0; n < std::ssize(marks.values()); n += width) {
        const Mark worst = std::ranges::max(marks.values().subspan(n, width));
        if (worst != Mark::kUntold)
          flags.readings.push_back({{place_in(marks.shape(), n)}, worst == Mark::kRight ? 1.0 : 0.0, 0});
      }
    }
    if (Statement region = all.empty() ? Statement() : Differences("", all).by_comparisons()) return region;
  }
  return {};
}

Statement offset_rule(std::string_view name, std::span<const Quantity> pieces) {
  return Differences(name, pieces).rule(true);
}

Statement difference_of_offsets(std::string_view name, std::span<const Quantity> pieces) {
  const Differences differences(name, pieces);
  if (Statement rule = differences.rule(true)) return rule;
  if (const Statement how = displacement_rule(pieces)) return {"differs"_id, name, how};
  const Statement example = differences.example(true),
                  pattern = example ? pattern_of_offsets(pieces) : Statement();
  return pattern ? Statement("together"_id, Statements{example, pattern}) : example;
}

}  // namespace attncheck
