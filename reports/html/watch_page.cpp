#include "reports/html/watch_page.hpp"

#include <algorithm>
#include <cmath>

#include "reports/html/charts.hpp"
#include "reports/html/page.hpp"
#include "reports/html/pictures.hpp"

namespace attncheck {
namespace {

Html layer_chart(const std::vector<WatchedLayer>& layers, const std::string& op) {
  BarChart chart{.reference = 1, .logarithmic = true};
  for (const WatchedLayer& layer : layers) {
    if (layer.op != op) continue;
    Bar bar{layer.error_over_bound, "not judged"};
    if (bar.value) bar.text = std::isfinite(*bar.value) ? fmt::format("{:.3g}", *bar.value) : "not finite";
    if (bar.value && !std::isfinite(*bar.value)) bar.value.reset();
    if (layer.failed > 0)
      bar.text += fmt::format(": {} of {} failed", layer.failed, counted(layer.calls, "call"));
    bar.stands_out = layer.failed > 0;
    chart.groups.push_back({layer.name, {bar}});
  }
  return panel(op, bar_chart(chart));
}

Html failure_panel(const WatchedFailure& failure) {
  Html lines;
  for (const std::string& line : failure.lines) lines += html("<li>{}</li>\n", line);
  return html("<article class=\"panel finding\"><h3>{}</h3><ul class=\"diagnosis\">\n{}</ul>\n{}</article>\n",
              failure.title, lines, pictures_html(failure.pictures));
}

}  // namespace

std::string watch_page(const WatchReport& report) {
  const Tone tone = !report.failures.empty()   ? Tone::kBad
                    : report.verdict == "PASS" ? Tone::kGood
                                               : Tone::kWarning;
  Page page{report.verdict, tone, "watch", report.summary};
  for (const std::string& note : report.notes) page.body += notice(Tone::kWarning, note);

  Html failures, charts;
  for (const WatchedFailure& failure : report.failures) failures += failure_panel(failure);
  std::vector<std::string> ops;
  for (const WatchedLayer& layer : report.layers) {
    if (std::ranges::count(ops, layer.op) > 0) continue;
    ops.push_back(layer.op);
    charts += layer_chart(report.layers, layer.op);
  }
  page.body += section("Error over bound",
                       "Each layer's largest error as a share of its bound. A call fails past the line at 1.",
                       charts) +
               section("Failures", "The first call that failed in each layer.", failures);
  return page_text(page);
}

}  // namespace attncheck
