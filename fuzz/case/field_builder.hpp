// Makes a row of the field table from a member of Case. A default, once released, never changes.
#pragma once

#include <utility>

#include "fuzz/case/fields.hpp"

namespace attncheck {

class FieldBuilder {
 public:
  using Choices = std::vector<std::string_view>;
  using Test = bool (*)(const Case&);

  template <class T>
  FieldBuilder(std::string_view name, T Case::*member) {
    field_.name = name;
    bind(member);
    keep_default();
  }

  // The choices follow the enum's order.
  template <class Enum>
  FieldBuilder(std::string_view name, Enum Case::*member, const Choices& names) {
    field_.name = name;
    field_.kind = Field::Kind::kChoice;
    field_.choices = names;
    field_.get = [=](const Case& c) { return std::string(names[static_cast<size_t>(c.*member)]); };
    field_.assign = [=](Case& c, const FieldValue& value) {
      c.*member = static_cast<Enum>(std::ranges::find(names, std::get<std::string>(value)) - names.begin());
    };
    keep_default();
  }

  FieldBuilder& from(Index least, Index most = INT32_MAX);
  FieldBuilder& only_for(std::vector<Op> ops, Test condition = nullptr);
  FieldBuilder& only_for(Op op, Test condition = nullptr) { return only_for(std::vector{op}, condition); }
  FieldBuilder& attention(Test condition = nullptr) { return only_for(Op::kAttention, condition); }
  FieldBuilder& when(Test condition);
  FieldBuilder& always_written();
  FieldBuilder& defaults_to(std::function<FieldValue(const Case&)> fallback);
  FieldBuilder& follows(Index Case::*leader);
  FieldBuilder& follows_dtype();
  FieldBuilder& or_listed(const Field::List& list);
  FieldBuilder& or_listed(const Field::Table& table);

  operator Field() const { return field_; }  // NOLINT(google-explicit-constructor)

 private:
  void keep_default();
  void bind(bool Case::*member);
  void bind(Index Case::*member);
  void bind(DType Case::*member);
  void bind(std::optional<DType> Case::*member);
  void bind(View Case::*member);
  void bind(std::optional<Index> Case::*member);
  void bind(std::optional<double> Case::*member);

  Field field_;
};

}  // namespace attncheck
