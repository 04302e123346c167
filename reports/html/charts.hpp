// Charts, in plain HTML so that they follow the width of the screen and its colour scheme.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "reports/html/markup.hpp"

namespace attncheck {

struct Bar {
  std::optional<double> value{};  // none: no bar, only the text
  std::string text{};             // after the bar: "612 TFLOP/s", or why there is none
  std::optional<std::pair<double, double>> whisker{};
  bool stands_out = false;  // in the next series' colour
};

struct BarGroup {
  std::string label;
  std::vector<Bar> bars;  // one for each series
};

struct BarChart {
  std::vector<std::string> series{};  // named in a legend, if there are several
  std::vector<BarGroup> groups{};
  std::optional<double> reference{};  // a line across the bars, such as a speed-up of 1
  bool logarithmic = false;           // of 1 + value, for counts
};

// Horizontal bars that start at zero. Nothing, if there is no group.
Html bar_chart(const BarChart& chart);

// Counts in equal steps from 0 to 1.
Html histogram(std::span<const int64_t> counts);

// Each key is a CSS class that sets a colour, and its meaning.
Html legend(const std::vector<std::pair<std::string, std::string>>& keys);

}  // namespace attncheck
