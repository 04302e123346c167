#include "fuzz/case/json_text.hpp"

#include <fmt/format.h>

#include <cstring>
#include <fstream>
#include <set>

#include "reference/bad_input.hpp"
#include "reference/spelling.hpp"

namespace attncheck {
namespace {

constexpr size_t kDeepestNesting = 16;
// Each insertion scans the keys so far, to keep their order.
constexpr size_t kMostKeys = 4096;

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

// Goes through the text before anything is built. The library's parser callback could do the same, but it
// takes quadratic time on a long list of objects.
class Inspector final : public nlohmann::json_sax<Json> {
 public:
  bool start_object(size_t /*size*/) override { return enter(); }
  bool start_array(size_t /*size*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(std::string& name) override {
    if (!keys_.back().insert(name).second)
      throw BadInput(fmt::format("the key {} appears twice", in_quotes(name)));
    if (keys_.back().size() > kMostKeys)
      throw BadInput(fmt::format("an object has more than {} keys", kMostKeys));
    return true;
  }

  bool parse_error(size_t /*at*/, const std::string& /*token*/, const Json::exception& error) override {
    throw BadInput("not valid JSON: " + plain_cause(error.what()));
  }

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const std::string& /*text*/) override { return true; }
  bool string(std::string& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }

 private:
  bool enter() {
    if (keys_.size() == kDeepestNesting)
      throw BadInput(fmt::format("it is nested deeper than {} levels", kDeepestNesting));
    keys_.emplace_back();
    return true;
  }

  bool leave() {
    keys_.pop_back();
    return true;
  }

  std::vector<std::set<std::string>> keys_;  // of each open object or list
};

}  // namespace

Json parse_json(std::string_view text) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff") ||
      text.find('\0') != std::string_view::npos) {
    throw BadInput("this is UTF-16 or binary data; save it as UTF-8");
  }
  const std::string clean = without_trailing_commas(text);
  Inspector inspector;
  Json::sax_parse(clean, &inspector, Json::input_format_t::json, true, true);
  return Json::parse(clean, nullptr, true, true);
}

void require_version(const Json& json, const char* kind, int version) {
  if (!json.contains("version") || json["version"] == version) return;
  const std::string given = json_text(json["version"]).substr(0, 40);
  if (json["version"].is_string())
    throw BadInput(
        fmt::format("version must be a number, such as {} without quotes, not the text {}", version, given));
  if (!json["version"].is_number())
    throw BadInput(fmt::format("version must be a number, such as {}, not {}", version, given));
  throw BadInput(
      fmt::format("version is {}, but this attncheck reads {} of version {}", given, kind, version));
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
