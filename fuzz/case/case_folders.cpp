// Finds and reads the case files that a user names.
#include <fmt/format.h>

#include <set>

#include "fuzz/case/call_file.hpp"
#include "fuzz/case/json_text.hpp"
#include "reference/bad_input.hpp"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

constexpr size_t kLargestCaseList = size_t{64} << 20;

bool has_case_extension(const fs::path& file) {
  std::string extension = file.extension();
  for (char& letter : extension) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return extension == ".json" || extension == ".jsonl";
}

// A report folder holds report.json beside its findings.
bool is_report(const fs::path& file, const std::string& text) {
  return file.filename() == "report.json" && text.find("\"exit_code\"") != std::string::npos;
}

// With their numbers, and without those that are blank or a comment.
std::vector<std::pair<size_t, std::string_view>> filled_lines(std::string_view text) {
  std::vector<std::pair<size_t, std::string_view>> lines;
  for (size_t start = 0, end = 0, number = 1; start < text.size(); start = end + 1, ++number) {
    end = std::min(text.find('\n', start), text.size());
    const size_t first = std::min(text.find_first_not_of(" \t\r", start), end);
    const std::string_view line = text.substr(first, end - first);
    if (!line.empty() && !line.starts_with("//")) lines.emplace_back(number, line);
  }
  return lines;
}

bool is_json(std::string_view text) {
  try {
    parse_json(text);
    return true;
  } catch (const BadInput&) {
    return false;
  }
}

void read_cases(const fs::path& file, bool from_folder, CaseFiles& found) {
  std::string name = file.string();
  const auto add = [&](std::string_view text) {
    if (text.size() > kLargestCaseFile)
      throw BadInput(fmt::format("it is larger than {} bytes", kLargestCaseFile));
    found.cases.push_back({name, parse_case_file(text)});
    require_saved_tensors(found.cases.back().file);
  };
  try {
    if (has_call_extension(file)) {
      if (from_folder && !holds_a_call(file)) return found.passed_over.push_back(name);
      found.read.push_back(file);
      found.cases.push_back({name, load_call_file(file)});
      return require_saved_tensors(found.cases.back().file);
    }
    const std::string text = read_text_file(file, kLargestCaseList);
    if (from_folder && is_report(file, text)) return found.passed_over.push_back(name);
    found.read.push_back(file);
    const auto lines = filled_lines(text);
    if (lines.size() < 2 || !is_json(lines.front().second) || is_json(text)) return add(text);
    for (const auto& [number, line] : lines) {
      name = fmt::format("{}:{}", file.string(), number);
      add(line);
    }
  } catch (const BadInput& error) {
    throw BadInput(fmt::format("{}: {}", name, error.what()));
  }
}

// A report keeps a finding's script and its tensors beside the case file.
bool belongs_to_a_case(fs::path file) {
  std::error_code ignored;
  return (file.extension() == ".py" || has_call_extension(file)) &&
         fs::exists(file.replace_extension(".json"), ignored);
}

// Links may lead to a folder twice, or in a circle.
void read_folder(const fs::path& folder, std::set<fs::path>& visited, CaseFiles& found) {
  if (!visited.insert(fs::canonical(folder)).second) return;
  const std::set<fs::path> entries{fs::directory_iterator(folder), fs::directory_iterator()};
  for (const fs::path& entry : entries) {
    std::error_code error;
    const fs::file_status status = fs::status(entry, error);
    // A broken link may have been one to a folder of cases.
    if (error) throw fs::filesystem_error("status", entry, error);
    if (fs::is_directory(status)) {
      read_folder(entry, visited, found);
    } else if (has_case_extension(entry) || has_call_extension(entry)) {
      read_cases(entry, true, found);
    } else {
      found.passed_over.push_back(entry.string());
    }
  }
}

}  // namespace

CaseFiles load_case_files(const std::vector<std::string>& paths) {
  CaseFiles found;
  for (const std::string& path : paths) {
    if (std::error_code ignored; !fs::is_directory(path, ignored)) {
      read_cases(path, false, found);
      continue;
    }
    const size_t earlier = found.cases.size();
    try {
      std::set<fs::path> visited;
      read_folder(path, visited, found);
    } catch (const fs::filesystem_error& error) {
      throw BadInput(fmt::format("{}: cannot be read: {}", error.path1().string(), error.code().message()));
    }
    if (found.cases.size() == earlier)
      throw BadInput(fmt::format("{}: this folder holds no case file (*.json) and no saved call", path));
  }
  std::erase_if(found.passed_over, belongs_to_a_case);
  return found;
}

}  // namespace attncheck
