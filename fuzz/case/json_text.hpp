// JSON as people and their editors write it.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

namespace attncheck {

using Json = nlohmann::ordered_json;

// Takes a byte order mark, comments and trailing commas. Throws BadInput on a duplicate key, on nesting
// deeper than 16, and on all else that is not JSON.
Json parse_json(std::string_view text);

// Throws BadInput if `json` states another version. `kind` is as in "reads case files of version 1".
void require_version(const Json& json, const char* kind, int version);

// Throws BadInput if the file cannot be read, or is larger than `limit` bytes.
std::string read_text_file(const std::filesystem::path& path, size_t limit);

// Bytes that are not UTF-8, as in a kernel's output, become U+FFFD.
inline std::string json_text(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace attncheck
