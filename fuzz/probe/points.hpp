// The readings of several cases, side by side, and what a rule for them can be made of.
#pragma once

#include "fuzz/probe/quantities.hpp"

namespace attncheck {

struct Point {
  size_t piece;
  const Reading* reading;
  Index offset;
  double right;

  double used() const { return reading->used; }
  bool is_off_by(double rooms) const {
    return used() != right && !(std::abs(used() - right) <= rooms * reading->room);
  }
};

struct PointRule {
  Statement how;
  std::function<bool(const Point&)> fits;
  bool is_named = false;  // after something else, which may only be alike in these cases
};

using PointValue = std::function<double(const Point&)>;

// What the readings have beside them, by name.
std::vector<std::pair<Statement, PointValue>> others_of(std::span<const Quantity> pieces);

// Functions of the right value, the plainest first. Their constants are fitted to the wrong points.
std::vector<PointRule> value_rules(std::span<const Quantity> pieces, std::span<const Point> wrong);

// The other quantities that have a short name, the indices and the call's sizes. They refer to `points`.
std::vector<Variable> variables_of(std::span<const Quantity> pieces, const std::vector<Point>& points,
                                   Numbers numbers);

}  // namespace attncheck
