#pragma once

#include <cmath>

namespace attncheck {

// The multiple of a direction that comes nearest to the errors, each measured in its bound.
struct LeastSquares {
  double along = 0, length = 0;

  void add(double error, double direction, double bound) {
    if (!(bound > 0) || !std::isfinite(error * direction)) return;
    along += error * direction / (bound * bound);
    length += direction * direction / (bound * bound);
  }
  double multiple() const { return length > 0 ? along / length : 0; }
};

}  // namespace attncheck
