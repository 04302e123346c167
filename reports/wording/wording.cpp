#include "reports/wording/wording.hpp"

#include <fmt/args.h>
#include <fmt/format.h>

#include <cmath>

#include "fuzz/case/precisions.hpp"
#include "reports/wording/sentences.hpp"

namespace attncheck {
namespace {

std::string capitalised(std::string text) {
  if (!text.empty()) text[0] = static_cast<char>(std::toupper(static_cast<unsigned char>(text[0])));
  return text;
}

std::string words_for(int64_t number, std::string_view style) {
  return style != "s" ? std::to_string(number) : number == 1 ? "" : "s";
}

std::string words_for(double number, std::string_view style) {
  const double closeness = std::clamp(-std::log10(std::abs(number - 1)), 1.0, 6.0);
  return fmt::format("{:.{}g}", number,
                     style == "factor"  ? 2 + static_cast<int>(closeness)
                     : style == "rough" ? 3
                                        : 6);
}

std::string words_for(const std::string& name, std::string_view style) {
  if (style == "plural") return name + (name.ends_with("ch") ? "es" : "s");
  for (const DeclarableRounding& rounding : kDeclarableRoundings) {
    if (style == "meaning" && name == rounding.name) return rounding.meaning;
    if (style == "untested" && name == rounding.name) return rounding.untested;
  }
  const auto found = nouns().find(name);
  if (style.empty() || found == nouns().end()) return style == "is" ? name + " is" : name;
  const std::string words(found->second.words);
  if (style == "is")
    return (words.starts_with("the ") || words.starts_with("in ") ? capitalised(words) : words) +
           (found->second.plural ? " are" : " is");
  return style == "bare" && words.starts_with("the ") ? words.substr(4) : words;
}

std::string words_for(const Statements& list, std::string_view style) {
  const char* const between = style == "semi"    ? "; "
                              : style == "space" ? " "
                              : style == "of"    ? ", of "
                                                 : ", ";
  const char* const last = style == "or" ? " or " : style.empty() || style == "upper" ? " and " : between;
  std::string text;
  for (size_t n = 0; n < list.size(); ++n)
    text += (n == 0 ? "" : n + 1 < list.size() ? between : last) + sentence_of(list[n]);
  if (style == "clause" && text.ends_with('.')) text.pop_back();
  return style == "upper" ? capitalised(text) : text;
}

}  // namespace

struct WordedValue {
  const Statement::Value* value;

  std::string in(std::string_view style) const {
    return std::visit([=](const auto& held) { return words_for(held, style); }, *value);
  }
};

}  // namespace attncheck

template <>
struct fmt::formatter<attncheck::WordedValue> {
  std::string_view style;

  constexpr auto parse(format_parse_context& context) {
    const auto* const end = std::find(context.begin(), context.end(), '}');
    style = {context.begin(), end};
    return end;
  }
  auto format(const attncheck::WordedValue& value, format_context& context) const {
    return fmt::format_to(context.out(), "{}", value.in(style));
  }
};

namespace attncheck {

std::string sentence_of(const Statement& statement) {
  static const auto all = [] {
    std::map<std::string_view, std::string_view> joined;
    for (const auto table : {sentences, serving_sentences, elementwise_sentences, step_sentences})
      joined.insert(table().begin(), table().end());
    return joined;
  }();
  const auto found = all.find(statement.id);
  if (found == all.end()) return statement.id;
  fmt::dynamic_format_arg_store<fmt::format_context> values;
  for (const Statement::Value& value : statement.parameters) values.push_back(WordedValue{&value});
  try {
    const std::string text = fmt::vformat(found->second, values);
    return statement.remedy.empty() ? text
                                    : fmt::format("{} If that is meant, declare {}.", text, statement.remedy);
  } catch (const fmt::format_error&) {
    return statement.id;  // a stored statement may lack parameters
  }
}

std::vector<std::string> sentences_of(const Statements& statements) {
  std::vector<std::string> lines(statements.size());
  std::ranges::transform(statements, lines.begin(), sentence_of);
  return lines;
}

}  // namespace attncheck
