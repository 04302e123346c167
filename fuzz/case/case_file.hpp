// Case files: JSON that a person can write.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "fuzz/case/saved_call.hpp"

namespace attncheck {

using Json = nlohmann::ordered_json;

constexpr int kCaseFormatVersion = 1;
constexpr size_t kLargestCaseFile = 1 << 20;

struct CaseFile {
  Case subject;
  std::vector<Case> after{};  // calls that must come first, in the same process
  std::string origin{}, note{};
  std::optional<SavedCall> call{};  // whose tensors it takes, in place of generated ones

  bool operator==(const CaseFile&) const = default;
};

struct NamedCase {
  std::string name;
  CaseFile file;
};

struct CaseFiles {
  std::vector<NamedCase> cases;
  std::vector<std::filesystem::path> read;
  std::vector<std::string> passed_over;  // the folders' other files
};

// Fields that hold their default are left out, apart from the main ones.
Json to_json(const CaseFile& file);

// The readers throw BadInput, with the field and the cause.
CaseFile case_file_from(const Json& json);
CaseFile parse_case_file(std::string_view text);
CaseFile load_case_file(const std::filesystem::path& path);

// Each file, and each *.json, *.jsonl and saved call below each folder, in the order of their names and
// through links. A file holds one case, or one on each line.
CaseFiles load_case_files(const std::vector<std::string>& paths);

// The regression cases that ship with attncheck.
std::vector<NamedCase> regression_corpus();

}  // namespace attncheck
