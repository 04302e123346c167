#include "reports/html/charts.hpp"

#include <algorithm>
#include <cmath>

namespace attncheck {
namespace {

constexpr size_t kSeriesColours = 6;

std::string series_class(size_t series) { return fmt::format("series{}", series % kSeriesColours); }

// Turns values into percentages of the longest bar.
class Scale {
 public:
  explicit Scale(const BarChart& chart) : logarithmic_(chart.logarithmic) {
    include(chart.reference.value_or(0));
    for (const BarGroup& group : chart.groups) {
      for (const Bar& bar : group.bars) {
        include(bar.value.value_or(0));
        if (bar.whisker) include(bar.whisker->second);
      }
    }
  }

  double operator()(double value) const { return longest_ > 0 ? 100 * length(value) / longest_ : 0; }

 private:
  double length(double value) const {
    if (!std::isfinite(value) || value < 0) return 0;
    return logarithmic_ ? std::log1p(value) : value;
  }
  void include(double value) { longest_ = std::max(longest_, length(value)); }

  bool logarithmic_;
  double longest_ = 0;
};

Html track(const BarChart& chart, const Scale& scale, const Bar& bar, size_t series) {
  Html marks;
  if (bar.value)
    marks += html(R"(<i class="bar {}" style="width:{:.1f}%"></i>)", series_class(series), scale(*bar.value));
  if (bar.whisker) {
    const double low = scale(bar.whisker->first);
    marks += html(R"(<i class="whisker" style="left:{:.1f}%;width:{:.1f}%"></i>)", low,
                  std::max(0.0, scale(bar.whisker->second) - low));
  }
  if (chart.reference)
    marks += html(R"(<i class="reference" style="left:{:.1f}%"></i>)", scale(*chart.reference));
  return html(R"(<span class="track">{}</span><span class="value{}">{}</span>)", marks,
              bar.value ? "" : " absent", bar.text);
}

}  // namespace

Html bar_chart(const BarChart& chart) {
  if (chart.groups.empty()) return {};
  const Scale scale(chart);
  Html rows;
  for (const BarGroup& group : chart.groups) {
    rows += html(R"(<span class="name" style="--bars:{}">{}</span>)", std::max<size_t>(1, group.bars.size()),
                 group.label);
    for (size_t series = 0; series < group.bars.size(); ++series)
      rows += track(chart, scale, group.bars[series], series + (group.bars[series].stands_out ? 1 : 0));
    rows += Html::trusted(chart.series.size() > 1 ? "<hr>\n" : "\n");
  }
  std::vector<std::pair<std::string, std::string>> keys;
  for (size_t series = 0; series < chart.series.size() && chart.series.size() > 1; ++series)
    keys.emplace_back(series_class(series), chart.series[series]);
  return html("{}<div class=\"bars\">\n{}</div>\n", legend(keys), rows);
}

Html histogram(std::span<const int64_t> counts) {
  const auto tallest = static_cast<double>(std::max<int64_t>(1, std::ranges::max(counts)));
  const double step = 1 / static_cast<double>(counts.size());
  Html bins;
  for (size_t bin = 0; bin < counts.size(); ++bin) {
    const double from = step * static_cast<double>(bin);
    // The rare cases near the bound are those that matter, so each bin that is not empty stays visible.
    const double height =
        counts[bin] == 0 ? 0 : std::max(2.0, 100 * static_cast<double>(counts[bin]) / tallest);
    bins +=
        html(R"(<span title="{:.2f} to {:.2f}: {}"><i class="series0" style="height:{:.1f}%"></i></span>)",
             from, from + step, counted(counts[bin], "case"), height);
  }
  return html(R"(<div class="histogram">{}</div>)"
              R"(<div class="ends"><span>0</span><span>0.5</span><span>1</span></div>)",
              bins);
}

Html legend(const std::vector<std::pair<std::string, std::string>>& keys) {
  Html items;
  for (const auto& [style, meaning] : keys) items += html(R"(<li><i class="{}"></i>{}</li>)", style, meaning);
  return items.empty() ? Html() : html("<ul class=\"legend\">{}</ul>\n", items);
}

}  // namespace attncheck
