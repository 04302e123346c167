#include "fuzz/protocol/statement_json.hpp"

#include <fmt/format.h>

#include <cmath>

#include "fuzz/case/json_text.hpp"
#include "reference/bad_input.hpp"

namespace attncheck {
namespace {

Json value_json(const auto& value) { return value; }

// JSON has no infinity and no NaN.
Json value_json(double number) {
  return std::isfinite(number) ? Json(number) : Json(fmt::format("{}", number));
}

Json value_json(const Statements& statements) {
  Json list = Json::array();
  for (const Statement& statement : statements) list.push_back(statement_json(statement));
  return list;
}

Statement::Value value_from(const Json& json) {
  if (json.is_number_integer()) return json.get<int64_t>();
  if (json.is_number()) return json.get<double>();
  if (!json.is_array()) return json.get<std::string>();
  Statements statements;
  for (const Json& item : json) statements.push_back(statement_from(item));
  return statements;
}

}  // namespace

Json statement_json(const Statement& statement) {
  Json json{{"id", statement.id}, {"parameters", Json::array()}};
  for (const Statement::Value& value : statement.parameters)
    json["parameters"].push_back(std::visit([](const auto& held) { return value_json(held); }, value));
  if (!statement.remedy.empty()) json["remedy"] = statement.remedy;
  return json;
}

Statement statement_from(const Json& json) {
  try {
    Statement statement;
    json.at("id").get_to(statement.id);
    for (const Json& value : json.at("parameters")) statement.parameters.push_back(value_from(value));
    statement.remedy = json.value("remedy", "");
    return statement;
  } catch (const Json::exception&) {
    throw BadInput(R"(it must be an object like {"id": "ignored", "parameters": ["bias"]})");
  }
}

}  // namespace attncheck
