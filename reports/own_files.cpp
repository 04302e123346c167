#include "reports/own_files.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <set>

namespace attncheck {
namespace {

namespace fs = std::filesystem;

// A page names attncheck after its style sheet.
constexpr size_t kTellingBytes = size_t{1} << 18;

std::string start_of(const fs::path& path) {
  std::string text(kTellingBytes, '\0');
  std::ifstream file(path, std::ios::binary);
  text.resize(static_cast<size_t>(file.read(text.data(), std::ssize(text)).gcount()));
  return text;
}

std::string without_spaces(std::string text) {
  std::erase_if(text, [](unsigned char letter) { return std::isspace(letter) != 0; });
  return text;
}

bool has_part(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

// Whether the text is a JSON object of a version, and then of this key.
bool follows_version(const std::string& text, std::string_view key) {
  const std::string json = without_spaces(text);
  return json.starts_with(R"({"version":)") &&
         std::string_view(json).substr(json.find(',') + 1).starts_with(fmt::format(R"("{}":)", key));
}

// "## attncheck gate: PASS", or "## PASS: attncheck bench cpu".
bool is_summary(std::string_view text) {
  const std::string_view heading = text.substr(0, text.find('\n'));
  return std::ranges::any_of(
      std::array{"PASS", "FAIL", "TOO LITTLE WAS", "NOT FINISHED"}, [&](const char* word) {
        return (heading.starts_with("## attncheck") && has_part(heading, fmt::format(": {}", word))) ||
               (heading.starts_with(fmt::format("## {}", word)) && has_part(heading, ": attncheck "));
      });
}

bool begins_as(const std::string& text, OwnFile kind) {
  switch (kind) {
    case OwnFile::kReport: return follows_version(text, "attncheck");
    case OwnFile::kPage: return has_part(text, "<body>\n<header><p class=\"product\">attncheck</p>");
    case OwnFile::kSummary: return is_summary(text);
    case OwnFile::kJunit: return has_part(text.substr(0, 80), "?>\n<testsuites name=\"attncheck\" ");
    case OwnFile::kBaseline: return follows_version(text, "timings");
    case OwnFile::kExport: return text.find(R"({"__metadata__":{"case":"{\"version\":)") == sizeof(uint64_t);
  }
  return false;
}

}  // namespace

bool is_replaceable(const fs::path& path, OwnFile kind) {
  std::error_code ignored;
  const fs::file_status status = fs::symlink_status(path, ignored);
  if (!fs::exists(status)) return true;
  return fs::is_regular_file(status) &&
         (fs::file_size(path, ignored) == 0 || begins_as(start_of(path), kind));
}

bool reports_a_finding(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) && has_part(without_spaces(start_of(path)), R"("exit_code":1,)");
}

fs::path first_input_among(const Paths& files, const Paths& inputs) {
  std::error_code absent;
  std::set<fs::path> places;
  for (const fs::path& input : inputs) places.insert(fs::canonical(input, absent));
  places.erase(fs::path());
  const auto found = std::ranges::find_if(
      files, [&](const fs::path& file) { return places.contains(fs::canonical(file, absent)); });
  return found == files.end() ? fs::path() : *found;
}

fs::path checked_output(const char* option, const fs::path& path, OwnFile kind, const Paths& inputs) {
  const auto refusal = [&](std::string_view cause) {
    return BadInput(fmt::format("{} {}: {}", option, path.string(), cause));
  };
  std::error_code ignored;
  // A pipe or a device is written to, and not replaced.
  if (fs::is_other(fs::status(path, ignored))) return path;
  if (fs::is_directory(path, ignored)) throw refusal("cannot write there: it is a folder");
  if (std::ranges::any_of(inputs,
                          [&](const fs::path& input) { return fs::equivalent(input, path, ignored); }))
    throw refusal("this command reads that file, and would replace it; name another");
  fs::path target = fs::is_symlink(path, ignored) && fs::exists(path, ignored) ? fs::canonical(path) : path;
  if (!is_replaceable(target, kind))
    throw refusal("this command did not write that file, and would replace it; remove it, or name another");
  return target;
}

}  // namespace attncheck
