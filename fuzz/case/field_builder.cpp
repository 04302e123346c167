#include "fuzz/case/field_builder.hpp"

namespace attncheck {
namespace {

template <class T>
void bind_value(Field& field, Field::Kind kind, T Case::*member) {
  field.kind = kind;
  field.get = [=](const Case& c) { return c.*member; };
  field.assign = [=](Case& c, const FieldValue& value) { c.*member = std::get<T>(value); };
}

template <class T>
void bind_optional(Field& field, Field::Kind kind, std::optional<T> Case::*member) {
  field.kind = kind;
  field.nullable = true;
  field.get = [=](const Case& c) { return c.*member ? FieldValue(*(c.*member)) : FieldValue(); };
  field.assign = [=](Case& c, const FieldValue& value) {
    c.*member = std::holds_alternative<T>(value) ? std::optional(std::get<T>(value)) : std::nullopt;
  };
}

}  // namespace

void FieldBuilder::bind(bool Case::*member) { bind_value(field_, Field::Kind::kFlag, member); }
void FieldBuilder::bind(Index Case::*member) { bind_value(field_, Field::Kind::kInteger, member); }
void FieldBuilder::bind(std::optional<Index> Case::*member) {
  bind_optional(field_, Field::Kind::kInteger, member);
}
void FieldBuilder::bind(std::optional<double> Case::*member) {
  bind_optional(field_, Field::Kind::kNumber, member);
}

void FieldBuilder::bind(DType Case::*member) {
  field_.kind = Field::Kind::kChoice;
  for (const Format& format : kFormats) {
    if (format.is_real() && !format.is_quantised()) field_.choices.emplace_back(format.name);
  }
  field_.get = [=](const Case& c) { return std::string(format_of(c.*member).name); };
  field_.assign = [=](Case& c, const FieldValue& value) {
    c.*member = std::ranges::find(kFormats, std::get<std::string>(value), &Format::name)->type;
  };
}

void FieldBuilder::bind(std::optional<DType> Case::*member) {
  field_.kind = Field::Kind::kChoice;
  field_.choices = {"plain"};
  for (const Format& format : kFormats) {
    if (format.is_quantised()) field_.choices.emplace_back(format.name);
  }
  field_.get = [=](const Case& c) { return std::string(c.*member ? format_of(*(c.*member)).name : "plain"); };
  field_.assign = [=](Case& c, const FieldValue& value) {
    const auto* const format = std::ranges::find(kFormats, std::get<std::string>(value), &Format::name);
    c.*member = format != kFormats.end() ? std::optional(format->type) : std::nullopt;
  };
}

void FieldBuilder::bind(View Case::*member) {
  field_ =
      FieldBuilder(field_.name, member,
                   {"dense", "fenced", "offset", "transposed", "padded", "packed", "far", "broadcast-batch",
                    "broadcast-heads", "broadcast-rows", "spaced", "channel-major", "flush", "sliced"});
}

void FieldBuilder::keep_default() {
  field_.fallback = [value = field_.get(Case{})](const Case&) { return value; };
}

FieldBuilder& FieldBuilder::from(Index least, Index most) {
  field_.least = least;
  field_.most = most;
  return *this;
}

FieldBuilder& FieldBuilder::only_for(std::vector<Op> ops, Test condition) {
  field_.only_for = std::move(ops);
  return when(condition);
}

FieldBuilder& FieldBuilder::when(Test condition) {
  field_.condition = condition;
  return *this;
}

FieldBuilder& FieldBuilder::always_written() {
  field_.always_written = true;
  return *this;
}

FieldBuilder& FieldBuilder::defaults_to(std::function<FieldValue(const Case&)> fallback) {
  field_.fallback = std::move(fallback);
  return *this;
}

FieldBuilder& FieldBuilder::follows(Index Case::*leader) {
  return defaults_to([=](const Case& c) { return c.*leader; });
}

FieldBuilder& FieldBuilder::follows_dtype() {
  return defaults_to([](const Case& c) { return std::string(format_of(c.dtype).name); });
}

FieldBuilder& FieldBuilder::or_listed(const Field::List& list) {
  field_.list = list;
  field_.assign = [list, get = field_.get, assign = field_.assign](Case& c, const FieldValue& value) {
    if (value != get(c)) (c.*list.entries).clear();
    assign(c, value);
  };
  return *this;
}

FieldBuilder& FieldBuilder::or_listed(const Field::Table& table) {
  field_.table = table;
  field_.assign = [table, get = field_.get, assign = field_.assign](Case& c, const FieldValue& value) {
    if (value != get(c)) (c.*table.rows).clear();
    assign(c, value);
  };
  return *this;
}

}  // namespace attncheck
