#include "fuzz/case/case_file.hpp"

#include <fmt/format.h>

#include <cmath>

#include "fuzz/case/fields.hpp"
#include "fuzz/case/json_text.hpp"
#include "reference/bad_input.hpp"
#include "reference/spelling.hpp"

namespace attncheck {
namespace {

constexpr size_t kMostEarlierCalls = 4096;

FieldValue field_value(const Field& field, const Json& json) {
  if (json.is_null()) return {};
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_string()) return json.get<std::string>();
  if (json.is_number()) return json.get<double>();
  throw BadInput(
      fmt::format("{} takes one value, not {}", field.name, json.is_array() ? "a list" : "an object"));
}

Json json_value(const FieldValue& value) {
  return std::visit(
      []<class T>(const T& held) -> Json {
        if constexpr (std::is_same_v<T, std::monostate>) {
          return nullptr;
        } else {
          return held;
        }
      },
      value);
}

void require_known_keys(const Json& json, std::vector<std::string_view> known) {
  if (!json.is_object()) throw BadInput("a case must be a JSON object, such as {\"q_len\": 126}");
  for (const Field& field : case_fields()) known.push_back(field.name);
  for (const auto& item : json.items()) {
    if (std::ranges::find(known, item.key()) == known.end())
      throw BadInput(unknown_name("field", item.key(), known));
  }
}

void read_list(const Field& field, const Json& json, Case& c) {
  const Index most = c.*field.list->most;
  if (std::cmp_not_equal(json.size(), c.batch))
    throw BadInput(fmt::format("{} has {} entries, but batch is {}", field.name, json.size(), c.batch));
  std::vector<Index>& entries = c.*field.list->entries;
  for (const Json& entry : json) {
    const double size = entry.is_number() ? entry.get<double>() : -1;
    if (size < 0 || size > static_cast<double>(most) || size != std::floor(size))
      throw BadInput(
          fmt::format("{}[{}] must be a whole number from 0 to {}", field.name, entries.size(), most));
    entries.push_back(static_cast<Index>(size));
  }
  field.list->name_recipe(c);
}

// Entries past a sequence's pages are padding, as in a table that was printed from a tensor.
void read_table(const Field& field, const Json& json, Case& c) {
  if (!field.matters(c)) throw BadInput(fmt::format("{} needs \"kv_storage\": \"paged\"", field.name));
  if (std::cmp_not_equal(json.size(), c.batch))
    throw BadInput(fmt::format("{} has {} rows, but batch is {}", field.name, json.size(), c.batch));
  const std::vector<Index> widths = field.table->widths(c);
  PageTable rows(widths.size());
  for (size_t b = 0; b < rows.size(); ++b) {
    if (!json[b].is_array() || std::cmp_less(json[b].size(), widths[b])) {
      throw BadInput(fmt::format("{}[{}] must list the {} pages of that sequence, with page_size {}",
                                 field.name, b, widths[b], c.page_size));
    }
    for (Index n = 0; n < widths[b]; ++n) {
      const Json& entry = json[b][static_cast<size_t>(n)];
      const double page = entry.is_number() ? entry.get<double>() : -1;
      const Index most = (Index{1} << 30) / c.page_size * 3 / 2;
      if (page < 0 || page > static_cast<double>(most) || page != std::floor(page))
        throw BadInput(fmt::format("{}[{}][{}] must be a whole number from 0 to {}", field.name, b, n, most));
      rows[b].push_back(static_cast<Index>(page));
    }
  }
  c.*field.table->rows = rows;
  field.table->name_recipe(c);
}

Case read_fields(const Json& json) {
  Case c;
  for (const Field& field : case_fields()) {
    const auto given = json.find(field.name);
    if (given == json.end()) {
      field.assign(c, field.fallback(c));
    } else if (field.list && given->is_array()) {
      read_list(field, *given, c);
    } else if (field.table && given->is_array()) {
      read_table(field, *given, c);
    } else {
      field.assign(c, field.checked(field_value(field, *given)));
    }
    if (!field.applies_to(c.op) && !field.is_default(c)) {
      throw BadInput(
          fmt::format("{} does not apply to op {}", field.name, to_text(field_named("op").get(c))));
    }
  }
  if (const char* reason = contradiction(c)) throw BadInput(reason);
  return canonical(c);
}

void write_fields(const Case& given, Json& json) {
  // Lists must suit the sizes, which a probe may have changed.
  const bool has_lists = std::ranges::any_of(
      case_fields(), [&](const Field& field) { return field.is_listed(given) || field.has_rows(given); });
  const Case c = has_lists ? canonical(given) : given;
  for (const Field& field : case_fields()) {
    if (field.is_listed(c)) {
      json[std::string(field.name)] = c.*field.list->entries;
    } else if (field.has_rows(c)) {
      json[std::string(field.name)] = c.*field.table->rows;
    } else if (field.matters(c) && (field.always_written || !field.is_default(c))) {
      json[std::string(field.name)] = json_value(field.get(c));
    }
  }
}

std::string read_text(const Json& json, const char* key) {
  if (!json.contains(key)) return {};
  if (!json[key].is_string()) throw BadInput(fmt::format("{} must be text", key));
  return json[key].get<std::string>();
}

}  // namespace

Json to_json(const CaseFile& file) {
  Json json{{"version", kCaseFormatVersion}};
  if (!file.origin.empty()) json["origin"] = file.origin;
  if (!file.note.empty()) json["note"] = file.note;
  write_fields(file.subject, json);
  if (file.call) json["call"] = saved_call_json(*file.call);
  for (const Case& earlier : file.after) {
    Json fields = Json::object();
    write_fields(earlier, fields);
    json["after"].push_back(fields);
  }
  return json;
}

CaseFile case_file_from(const Json& json) {
  // The version comes first: a newer file's other fields may be unknown here.
  require_version(json, "case files", kCaseFormatVersion);
  require_known_keys(json, {"version", "origin", "note", "after", "call"});
  CaseFile file{read_fields(json), {}, read_text(json, "origin"), read_text(json, "note")};
  if (json.contains("call")) file.call = saved_call_from(json["call"], file.subject);
  if (!json.contains("after")) return file;
  if (!json["after"].is_array()) throw BadInput("after must be a list of cases");
  if (json["after"].size() > kMostEarlierCalls)
    throw BadInput(fmt::format("after may list at most {} cases", kMostEarlierCalls));
  for (const Json& earlier : json["after"]) {
    try {
      require_known_keys(earlier, {});
      file.after.push_back(read_fields(earlier));
    } catch (const BadInput& error) {
      throw BadInput(fmt::format("after[{}]: {}", file.after.size(), error.what()));
    }
  }
  return file;
}

CaseFile parse_case_file(std::string_view text) { return case_file_from(parse_json(text)); }

CaseFile load_case_file(const std::filesystem::path& path) {
  try {
    return parse_case_file(read_text_file(path, kLargestCaseFile));
  } catch (const BadInput& error) {
    throw BadInput(fmt::format("{}: {}", path.string(), error.what()));
  }
}

}  // namespace attncheck
