#include "reports/html/page.hpp"

#include <array>

namespace attncheck {
namespace {

constexpr const char* kStyleSheet =
#include "page.css.inc"
    ;

const char* class_of(Tone tone) {
  return std::array{"plain", "good", "bad", "warning"}[static_cast<size_t>(tone)];
}

}  // namespace

std::string page_text(const Page& page) {
  return html(R"(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{0}: {2}</title>
<style>
{5}</style>
</head>
<body>
<header><p class="product">attncheck</p><h1><span class="badge {1}">{0}</span> {2}</h1><p class="lead">{3}</p></header>
<main>
{4}</main>
</body>
</html>
)",
              page.verdict, class_of(page.tone), page.title, page.subtitle, page.body,
              Html::trusted(kStyleSheet))
      .markup();
}

Html section(const std::string& title, const std::string& lead, const Html& body) {
  if (body.empty()) return {};
  return html("<section><h2>{}</h2>{}\n{}</section>\n", title,
              lead.empty() ? Html() : html(R"(<p class="lead">{}</p>)", lead), body);
}

Html panel(const std::string& title, const Html& body) {
  if (body.empty()) return {};
  return html("<div class=\"panel\">{}{}</div>\n", title.empty() ? Html() : html("<h3>{}</h3>", title), body);
}

Html columns(const Html& panels) {
  return panels.empty() ? Html() : html("<div class=\"columns\">\n{}</div>\n", panels);
}

Html notice(Tone tone, const std::string& text) {
  return html("<p class=\"notice {}\">{}</p>\n", class_of(tone), text);
}

Html key_figures(const std::vector<Figure>& figures) {
  Html items;
  for (const Figure& figure : figures)
    items += html(R"(<li class="{}"><b>{}</b> {}</li>)", class_of(figure.tone), figure.value, figure.label);
  return html("<ul class=\"figures\">{}</ul>\n", items);
}

Html table(const std::vector<std::string>& headings, const std::vector<std::vector<Html>>& rows) {
  if (rows.empty()) return {};
  const auto is_number = [&](size_t column) {
    return column < headings.size() && headings[column].starts_with('>');
  };
  const auto alignment = [&](size_t column) {
    return is_number(column) ? html(R"( class="number")") : Html();
  };
  Html head, body;
  for (size_t column = 0; column < headings.size(); ++column)
    head += html("<th{}>{}</th>", alignment(column), headings[column].substr(is_number(column) ? 1 : 0));
  for (const std::vector<Html>& row : rows) {
    Html cells;
    for (size_t column = 0; column < row.size(); ++column)
      cells += html("<td{}>{}</td>", alignment(column), row[column]);
    body += html("<tr>{}</tr>\n", cells);
  }
  return html("<div class=\"scrolls\"><table><thead><tr>{}</tr></thead><tbody>\n{}</tbody></table></div>\n",
              head, body);
}

Html facts(const std::vector<std::pair<std::string, std::string>>& names_and_values) {
  Html items;
  for (const auto& [name, value] : names_and_values) items += html("<dt>{}</dt><dd>{}</dd>", name, value);
  return html("<dl>{}</dl>\n", items);
}

Html copyable(const std::string& label, const std::string& line) {
  return html("<p class=\"label\">{}</p><pre>{}</pre>\n", label, line);
}

}  // namespace attncheck
