#include "fuzz/cases/json_text.hpp"

#include <fmt/format.h>

#include <cstring>
#include <fstream>
#include <set>

#include "reference/bad_input.hpp"
#include "reference/spelling.hpp"

namespace attncheck {
namespace {

constexpr int kDeepestNesting = 16;

// Where the string or comment that starts at `at` ends; `at` itself if none starts there.
size_t skip_string_or_comment(std::string_view text, size_t at) {
  const auto past = [&](std::string_view end) {
    return std::min(text.find(end, at + 2), text.size()) + end.size();
  };
  if (text.substr(at, 2) == "//") return past("\n");
  if (text.substr(at, 2) == "/*") return past("*/");
  if (text[at] != '"') return at;
  size_t end = at + 1;
  while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
  return end + 1;
}

// Spaces take their place, so that error positions stay right.
std::string without_trailing_commas(std::string_view text) {
  std::string clean(text);
  size_t comma = std::string::npos;
  char previous = ',';
  for (size_t at = 0; at < text.size(); at = std::max(at + 1, skip_string_or_comment(text, at))) {
    const char letter = text[at];
    if (std::string_view(" \t\r\n/").find(letter) != std::string_view::npos) continue;
    if ((letter == '}' || letter == ']') && comma != std::string::npos) clean[comma] = ' ';
    comma = letter == ',' && previous != '{' && previous != '[' ? at : std::string::npos;
    previous = letter;
  }
  return clean;
}

// The library's text without its error code, and without the excerpt, which may be long or not be text.
std::string plain_cause(std::string cause) {
  cause.erase(0, cause.find("] ") + 2);
  return cause.substr(0, std::min<size_t>(cause.find("; last read"), 200));
}

}  // namespace

Json parse_json(std::string_view text) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff") ||
      text.find('\0') != std::string_view::npos) {
    throw BadInput("this is UTF-16 or binary data; save it as UTF-8");
  }
  std::vector<std::set<std::string>> keys;
  const auto watch = [&](int depth, Json::parse_event_t event, Json& parsed) {
    if (depth > kDeepestNesting)
      throw BadInput(fmt::format("it is nested deeper than {} levels", kDeepestNesting));
    if (event == Json::parse_event_t::object_start) keys.emplace_back();
    if (event == Json::parse_event_t::object_end) keys.pop_back();
    if (event == Json::parse_event_t::key) {
      const auto& key = parsed.get_ref<const std::string&>();
      if (!keys.back().insert(key).second)
        throw BadInput(fmt::format("the key {} appears twice", in_quotes(key)));
      // Each insertion scans the keys so far, to keep their order.
      if (keys.back().size() > 4096) throw BadInput("an object has more than 4096 keys");
    }
    return true;
  };
  try {
    return Json::parse(without_trailing_commas(text), watch, true, true);
  } catch (const Json::exception& error) {
    throw BadInput("not valid JSON: " + plain_cause(error.what()));
  }
}

std::string read_text_file(const std::filesystem::path& path, size_t limit) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) throw BadInput("it is a folder, not a file");
  std::ifstream stream(path, std::ios::binary);
  if (!stream) throw BadInput(fmt::format("cannot be read: {}", std::strerror(errno)));
  std::string text;
  std::array<char, 1 << 14> chunk{};
  while (stream.read(chunk.data(), chunk.size()).gcount() > 0) {
    text.append(chunk.data(), static_cast<size_t>(stream.gcount()));
    if (text.size() > limit) throw BadInput(fmt::format("it is larger than {} bytes", limit));
  }
  return text;
}

}  // namespace attncheck
