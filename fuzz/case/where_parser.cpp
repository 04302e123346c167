#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cctype>
#include <charconv>
#include <cmath>

#include "fuzz/case/properties.hpp"
#include "fuzz/case/where.hpp"
#include "reference/bad_input.hpp"
#include "reference/spelling.hpp"

namespace attncheck {
namespace {

using Span = Condition::Span;
using Spans = std::vector<Span>;

constexpr const char* kUsage =
    "write FIELD=VALUES, such as head_dim=64,128 or q_len=1..512; or, in quotes for the shell, "
    "'kv_len%64!=0' or 'q_len>kv_len'";

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  return text.substr(0, text.find_last_not_of(' ') + 1);
}

bool means_none(std::string_view text) { return text == "none" || text == "null" || text == "None"; }

FieldValue parse_value(const Field& field, std::string_view text) {
  if (field.nullable && means_none(text)) return {};
  if (text == "true" || text == "True") return field.checked(true);
  if (text == "false" || text == "False") return field.checked(false);
  double number = 0;
  const char* const end = std::to_address(text.end());
  const auto parsed = std::from_chars(std::to_address(text.begin()), end, number);
  // "nan" is a choice of some fields, and the value of none.
  const bool is_number = parsed.ec == std::errc() && parsed.ptr == end && !std::isnan(number);
  return field.checked(is_number ? FieldValue(number) : FieldValue(std::string(text)));
}

bool is_numeric(const Field& field) {
  return field.kind == Field::Kind::kInteger || field.kind == Field::Kind::kNumber;
}

Span whole_range(const Field& field) {
  const double largest = largest_finite(DType::kFp32);
  return field.kind == Field::Kind::kInteger ? Span{field.least, field.most} : Span{-largest, largest};
}

FieldValue parse_limit(const Field& field, std::string_view text) {
  FieldValue value = parse_value(field, text);
  if (std::holds_alternative<std::monostate>(value)) throw BadInput("a range must end in numbers");
  return value;
}

Span parse_span(const Field& field, std::string_view text) {
  const size_t dots = text.find("..");
  if (dots == std::string_view::npos) return {parse_value(field, text), parse_value(field, text)};

  if (!is_numeric(field)) throw BadInput(fmt::format("{} takes a list, not a range", field.name));
  Span span = whole_range(field);
  if (const auto first = trimmed(text.substr(0, dots)); !first.empty())
    span.first = parse_limit(field, first);
  if (const auto last = trimmed(text.substr(dots + 2)); !last.empty()) span.last = parse_limit(field, last);
  if (span.last < span.first) throw BadInput("the range ends before it starts");
  return span;
}

Spans parse_list(const Field& field, std::string_view text) {
  Spans spans;
  for (size_t start = 0; start <= text.size();) {
    const size_t comma = std::min(text.find(',', start), text.size());
    spans.push_back(parse_span(field, trimmed(text.substr(start, comma - start))));
    start = comma + 1;
  }
  return spans;
}

// `direction` is 1 or -1.
FieldValue next_to(const FieldValue& number, int direction) {
  if (const auto* integer = std::get_if<Index>(&number)) return *integer + direction;
  return std::nextafter(std::get<double>(number), direction * HUGE_VAL);
}

// Of the values that the field can hold.
Spans all_but(const Field& field, Spans excluded) {
  std::vector<FieldValue> singles;
  if (field.nullable) singles.emplace_back();
  if (field.kind == Field::Kind::kFlag) singles.insert(singles.end(), {false, true});
  for (const std::string_view choice : field.choices) singles.emplace_back(std::string(choice));
  Spans spans;
  for (const FieldValue& value : singles) {
    if (std::ranges::find(excluded, value, &Span::first) == excluded.end()) spans.push_back({value, value});
  }
  if (!is_numeric(field)) return spans;

  Span rest = whole_range(field);
  std::ranges::sort(excluded, {}, &Span::first);
  for (const Span& gap : excluded) {
    if (gap.last < rest.first) continue;
    if (rest.first < gap.first) spans.push_back({rest.first, next_to(gap.first, -1)});
    rest.first = next_to(gap.last, 1);
  }
  if (rest.first <= rest.last) spans.push_back(rest);
  return spans;
}

Spans parse_spans(const Field& field, std::string_view sign, std::string_view text) {
  if (sign == "=" || sign == "==") return parse_list(field, text);
  if (sign == "!=") return all_but(field, parse_list(field, text));
  if (sign != "<" && sign != "<=" && sign != ">" && sign != ">=")
    throw BadInput(fmt::format("{} is not one of =, !=, <, <=, > and >=", in_quotes(sign)));
  if (!is_numeric(field)) throw BadInput(fmt::format("{} takes = or !=, not {}", field.name, sign));

  const bool above = sign[0] == '>';
  const FieldValue limit = parse_limit(field, text);
  Span span = whole_range(field);
  (above ? span.first : span.last) = sign.size() == 2 ? limit : next_to(limit, above ? 1 : -1);
  return span.first <= span.last ? Spans{span} : Spans{};
}

// A stand-in that checks the values of something other than a field.
Field integer_field(std::string_view name, Index least, Index most) {
  Field field;
  field.name = name;
  field.kind = Field::Kind::kInteger;
  field.least = least;
  field.most = most;
  return field;
}

const Field& size_named(std::string_view name) {
  const Field& field = field_or_property_named(name);
  if (field.kind != Field::Kind::kInteger)
    throw BadInput(fmt::format(
        "{} is not a whole number, so it takes no remainder, product or comparison with a field", name));
  return field;
}

bool starts_with_letter(std::string_view text) {
  return !text.empty() && std::isalpha(static_cast<unsigned char>(text[0])) != 0;
}

// Beside a size, a word other than "none" can only be meant as a field.
bool names_operand(const Field& field, std::string_view text) {
  return field.kind == Field::Kind::kInteger && starts_with_letter(text) &&
         text.find_first_of(",.") == std::string_view::npos && !means_none(text);
}

Condition parse_remainder(std::string_view name, std::string_view divisor, std::string_view sign,
                          std::string_view values) {
  Condition condition{&size_named(name), {}, Condition::Measure::kRemainder};
  Index limit = INT32_MAX;
  if (starts_with_letter(divisor)) {
    condition.operand = &size_named(divisor);
  } else {
    condition.operand = limit = std::get<Index>(parse_value(integer_field("the divisor", 1, limit), divisor));
  }
  condition.spans = parse_spans(integer_field("the remainder", 0, limit - 1), sign, values);
  return condition;
}

Condition parse_difference(std::string_view name, std::string_view other_name, std::string_view sign,
                           std::string_view values) {
  const Field& field = size_named(name);
  const Field& other = size_named(other_name);
  if (&other == &field) throw BadInput("it compares a field with itself");
  const Field difference = integer_field("the difference", -other.most, field.most);
  return {&field, parse_spans(difference, sign, values), Condition::Measure::kDifference, &other};
}

Condition parse_product(std::string_view name, std::string_view other_name, std::string_view sign,
                        std::string_view values) {
  const Field& field = size_named(name);
  const Field& other = size_named(other_name);
  const Field product = integer_field("the product", field.least * other.least, Condition::kLargestProduct);
  return {&field, parse_spans(product, sign, values), Condition::Measure::kProduct, &other};
}

bool is_field(std::string_view name) { return std::ranges::count(case_fields(), name, &Field::name) > 0; }

Condition parse_parts(std::string_view left, std::string_view sign, std::string_view right) {
  if (const size_t percent = left.find('%'); percent != std::string_view::npos)
    return parse_remainder(trimmed(left.substr(0, percent)), trimmed(left.substr(percent + 1)), sign, right);
  if (const size_t star = left.find('*'); star != std::string_view::npos)
    return parse_product(trimmed(left.substr(0, star)), trimmed(left.substr(star + 1)), sign, right);
  // A field's name holds no "-", but "q-len" is better told its right spelling.
  if (const size_t minus = left.find('-');
      minus != std::string_view::npos && is_field(trimmed(left.substr(0, minus))))
    return parse_difference(trimmed(left.substr(0, minus)), trimmed(left.substr(minus + 1)), sign, right);
  const Field& field = field_or_property_named(left);
  if (names_operand(field, right)) return parse_difference(left, right, sign, "0");
  return {&field, parse_spans(field, sign, right)};
}

// "1,024" and "16,384" are far likelier to mean one number than two, which "64,128" is not.
bool has_thousands_comma(std::string_view text) {
  constexpr const char* kDigits = "0123456789";
  for (size_t comma = text.find(','); comma != std::string_view::npos; comma = text.find(',', comma + 1)) {
    const std::string_view before = text.substr(0, comma);
    const std::string high(before.substr(before.find_last_not_of(kDigits) + 1));
    const std::string low(text.substr(comma + 1, text.find_first_not_of(kDigits, comma + 1) - comma - 1));
    if (!high.empty() && high.size() <= 3 && low.size() == 3 &&
        (low[0] == '0' || std::has_single_bit(std::stoul(high + low))))
      return true;
  }
  return false;
}

Spans overlap(const Spans& some, const Spans& others) {
  Spans common;
  for (const Span& one : some) {
    for (const Span& other : others) {
      const Span both{std::max(one.first, other.first), std::min(one.last, other.last)};
      if (both.first <= both.last) common.push_back(both);
    }
  }
  return common;
}

}  // namespace

Condition parse_condition(std::string_view text, std::string_view source) {
  try {
    constexpr const char* kSigns = "=!<>";
    const size_t start = text.find_first_of(kSigns);
    if (start == std::string_view::npos) throw BadInput(kUsage);
    const size_t end = std::min(text.find_first_not_of(kSigns, start), text.size());
    Condition condition = parse_parts(trimmed(text.substr(0, start)), text.substr(start, end - start),
                                      trimmed(text.substr(end)));
    if (condition.spans.empty()) throw BadInput("no value meets it");
    return condition;
  } catch (const BadInput& error) {
    throw BadInput(fmt::format("{} {}: {}", source, in_quotes(text), error.what()));
  }
}

std::vector<Condition> parse_conditions(const std::vector<std::string>& texts, std::string_view source) {
  std::vector<Condition> conditions;
  for (const std::string& text : texts) {
    if (has_thousands_comma(text)) {
      throw BadInput(fmt::format(
          "{} {}: a comma separates values. Write one number without it, or two with a space after it",
          source, in_quotes(text)));
    }
    const Condition next = parse_condition(text, source);
    const auto earlier = std::ranges::find_if(conditions, [&](const Condition& condition) {
      return next.measure == Condition::Measure::kValue && condition.lists_values_of(next.field->name);
    });
    if (Spans common = earlier == conditions.end() ? Spans{} : overlap(earlier->spans, next.spans);
        !common.empty()) {
      earlier->spans = std::move(common);
    } else {
      conditions.push_back(next);
    }
  }
  return conditions;
}

}  // namespace attncheck
