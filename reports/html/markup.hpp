// HTML in which text is escaped unless it is declared to be markup.
#pragma once

#include <fmt/format.h>

#include <string>
#include <type_traits>
#include <utility>

#include "reports/text.hpp"

namespace attncheck {

class Html {
 public:
  Html() = default;
  // NOLINTBEGIN(google-explicit-constructor): text may stand wherever markup does
  Html(const std::string& text) : markup_(xml_text(text)) {}
  Html(const char* text) : markup_(xml_text(text)) {}
  // NOLINTEND(google-explicit-constructor)

  static Html trusted(std::string markup) {
    Html html;
    html.markup_ = std::move(markup);
    return html;
  }

  const std::string& markup() const { return markup_; }
  bool empty() const { return markup_.empty(); }

  Html& operator+=(const Html& more) {
    markup_ += more.markup_;
    return *this;
  }
  friend Html operator+(Html first, const Html& second) { return std::move(first += second); }

 private:
  std::string markup_;
};

template <class T>
auto as_markup(const T& value) {
  if constexpr (std::is_arithmetic_v<T> && !std::is_same_v<T, char>) {
    return value;
  } else if constexpr (std::is_same_v<T, Html>) {
    return value.markup();
  } else {
    return xml_text(value);
  }
}

// Like fmt::format. The pattern is markup, and each argument that is not Html is escaped.
template <class... Values>
Html html(fmt::format_string<decltype(as_markup(std::declval<Values>()))...> pattern,
          const Values&... values) {
  return Html::trusted(fmt::format(pattern, as_markup(values)...));
}

}  // namespace attncheck
