#include "reports/html/coverage.hpp"

#include <fmt/ranges.h>

#include <set>

#include "reports/html/charts.hpp"
#include "reports/html/page.hpp"

namespace attncheck {
namespace {

// "q_len=9..64" comes before "q_len=65..512".
std::pair<std::string, uint64_t> natural_order(const BarGroup& group) {
  const size_t sign = group.label.find('=');
  if (sign == std::string::npos) return {group.label, 0};
  return {group.label.substr(0, sign), std::strtoull(group.label.c_str() + sign + 1, nullptr, 10)};
}

Html counts_chart(const CoverageTable& table, bool gaps) {
  BarChart chart;
  for (const auto& [name, count] : table.judged)
    chart.groups.push_back({name, {{static_cast<double>(count), with_commas(count)}}});
  for (const std::string& name : table.unjudged) {
    if (gaps) chart.groups.push_back({name, {{.text = "never"}}});
  }
  std::ranges::stable_sort(chart.groups, {}, natural_order);
  return bar_chart(chart);
}

// A triangle with a cell for each pair of features.
Html pairs_chart(const Coverage& coverage, bool gaps) {
  std::set<std::string> unjudged;
  if (gaps) unjudged.insert(coverage.pairs.unjudged.begin(), coverage.pairs.unjudged.end());
  const auto is_known = [](const CoverageTable& table, const std::string& name) {
    return table.judged.contains(name) || std::ranges::count(table.unjudged, name) > 0;
  };
  std::vector<std::string> names;
  for (const Capability& feature : all_capabilities()) {
    if (is_known(coverage.features, std::string(feature.name))) names.emplace_back(feature.name);
  }
  if (coverage.pairs.judged.empty() || names.size() < 2) return {};

  Html rows, foot;
  for (size_t second = 1; second < names.size(); ++second) {
    Html cells;
    for (size_t first = 0; first < second; ++first) {
      const std::string pair = names[first] + "+" + names[second];
      const auto found = coverage.pairs.judged.find(pair);
      const Index count = found == coverage.pairs.judged.end() ? 0 : found->second;
      const char* style = count >= 100 ? "series0" : count >= 10 ? "error2" : count > 0 ? "error1" : "error5";
      cells += count > 0 || unjudged.contains(pair) ? html(R"(<td><i class="{}" title="{}: {}"></i></td>)",
                                                           style, pair, counted(count, "case"))
                                                    : html("<td></td>");
    }
    rows += html("<tr><th>{}</th>{}</tr>\n", names[second], cells);
    foot += html("<th><span>{}</span></th>", names[second - 1]);
  }
  return legend({{"error5", "never"},
                 {"error1", "1 to 9"},
                 {"error2", "10 to 99"},
                 {"series0", "100 or more"}}) +
         html(
             "<div class=\"scrolls\"><table "
             "class=\"pairs\">\n{}<tfoot><tr><th></th>{}</tr></tfoot></table></div>\n",
             rows, foot);
}

}  // namespace

Html coverage_html(const Coverage& coverage, bool gaps) {
  Html undeclared;
  if (!coverage.undeclared.empty())
    undeclared = notice(Tone::kPlain,
                        fmt::format("Not declared, so not tested: {}", fmt::join(coverage.undeclared, ", ")));
  return undeclared +
         columns(panel("Features", counts_chart(coverage.features, gaps)) +
                 panel("Sizes", counts_chart(coverage.sizes, gaps)) +
                 panel("Input families", counts_chart(coverage.families, gaps))) +
         panel("Pairs of features", pairs_chart(coverage, gaps));
}

}  // namespace attncheck
