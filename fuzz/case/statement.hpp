// What a diagnosis says, as data. reports/wording/ has the sentence for each id.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "reference/problem.hpp"

namespace attncheck {

struct StatementId {
  std::string_view name;
};

// Every id is written with this suffix, by which a test finds them all.
constexpr StatementId operator""_id(const char* name, size_t size) { return {{name, size}}; }

struct Statement;
using Statements = std::vector<Statement>;

struct Statement {
  // A number, a name, or the statements that this one lists or qualifies.
  using Value = std::variant<int64_t, double, std::string, Statements>;

  std::string id;  // "" for none
  std::vector<Value> parameters;
  std::string remedy;  // the declaration under which it is no mistake, such as "lse_base=2"

  Statement() = default;
  template <class... Values>
  Statement(StatementId own_id, Values... values) : id(own_id.name) {  // NOLINT(google-explicit-constructor)
    (add(std::move(values)), ...);
  }

  explicit operator bool() const { return !id.empty(); }
  bool is(StatementId other) const { return id == other.name; }
  bool operator==(const Statement&) const = default;

 private:
  template <class T>
  void add(T value) {
    if constexpr (std::is_convertible_v<T, Statement>) {
      parameters.emplace_back(Statements{std::move(value)});
    } else if constexpr (std::is_convertible_v<T, std::string_view>) {
      parameters.emplace_back(std::string(std::move(value)));
    } else {
      parameters.emplace_back(std::move(value));
    }
  }
};

// Text from outside, such as a kernel's message or a line of a stored report.
inline Statement verbatim(const std::string& text) {
  return text.empty() ? Statement() : Statement("verbatim"_id, text);
}

inline Statement with_remedy(Statement statement, std::string declaration) {
  statement.remedy = std::move(declaration);
  return statement;
}

// How statements and pictures name an axis.
constexpr const char* axis_name(Dim dim) {
  switch (dim) {
    case Dim::kBatch: return "batch";
    case Dim::kHeads:
    case Dim::kKvHeads: return "head";
    case Dim::kQueries: return "row";
    case Dim::kKeys: return "key";
    case Dim::kPairs: return "pair";
    case Dim::kChannels:
    case Dim::kValueChannels: return "channel";
    case Dim::kNone: break;
  }
  return "element";
}

}  // namespace attncheck
