#include "fuzz/cases/where.hpp"

#include <fmt/format.h>

#include <charconv>

#include "reference/bad_input.hpp"
#include "reference/spelling.hpp"

namespace attncheck {
namespace {

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  return text.substr(0, text.find_last_not_of(' ') + 1);
}

FieldValue parse_value(const Field& field, std::string_view text) {
  if (field.nullable && (text == "none" || text == "null" || text == "None")) return {};
  if (text == "true" || text == "True") return field.checked(true);
  if (text == "false" || text == "False") return field.checked(false);
  double number = 0;
  const char* const end = std::to_address(text.end());
  const auto parsed = std::from_chars(std::to_address(text.begin()), end, number);
  return field.checked(parsed.ec == std::errc() && parsed.ptr == end ? FieldValue(number)
                                                                     : FieldValue(std::string(text)));
}

Condition::Span parse_span(const Field& field, std::string_view text) {
  const size_t dots = text.find("..");
  if (dots == std::string_view::npos) return {parse_value(field, text), parse_value(field, text)};

  const bool integer = field.kind == Field::Kind::kInteger;
  if (!integer && field.kind != Field::Kind::kNumber)
    throw BadInput(fmt::format("{} takes a list, not a range", field.name));
  const auto bound = [&](std::string_view side, Index open_integer, double open_number) {
    if (trimmed(side).empty()) return integer ? FieldValue(open_integer) : FieldValue(open_number);
    FieldValue value = parse_value(field, trimmed(side));
    if (std::holds_alternative<std::monostate>(value)) throw BadInput("a range must end in numbers");
    return value;
  };
  const double largest = largest_finite(DType::kFp32);
  Condition::Span span{bound(text.substr(0, dots), field.least, -largest),
                       bound(text.substr(dots + 2), field.most, largest)};
  if (span.last < span.first) throw BadInput("the range ends before it starts");
  return span;
}

}  // namespace

bool Condition::allows(const FieldValue& value) const {
  return std::ranges::any_of(spans,
                             [&](const Span& span) { return span.first <= value && value <= span.last; });
}

Condition parse_condition(std::string_view text) {
  try {
    const size_t equals = text.find('=');
    if (equals == std::string_view::npos)
      throw BadInput("write FIELD=VALUES, such as head_dim=64,128 or q_len=1..512");
    Condition condition{&field_named(trimmed(text.substr(0, equals))), {}};
    for (size_t start = equals + 1; start <= text.size();) {
      const size_t comma = std::min(text.find(',', start), text.size());
      condition.spans.push_back(parse_span(*condition.field, trimmed(text.substr(start, comma - start))));
      start = comma + 1;
    }
    return condition;
  } catch (const BadInput& error) {
    throw BadInput(fmt::format("--where {}: {}", in_quotes(text), error.what()));
  }
}

}  // namespace attncheck
