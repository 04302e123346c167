#include "reports/text.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>

namespace attncheck {
namespace {

bool is_alphanumeric(char letter) { return std::isalnum(static_cast<unsigned char>(letter)) != 0; }
bool is_among(char letter, std::string_view letters) {
  return letters.find(letter) != std::string_view::npos;
}
bool continues_a_character(char byte) { return (static_cast<uint8_t>(byte) & 0xc0) == 0x80; }

bool is_printable(uint32_t code) {
  const auto within = [code](uint32_t first, uint32_t last) { return code >= first && code <= last; };
  const bool control = code < 0x20 || within(0x7f, 0x9f);
  const bool breaks_or_turns_a_line = within(0x2028, 0x202e) || within(0x2066, 0x2069);
  const bool not_a_character = within(0xd800, 0xdfff) || within(0xfffe, 0xffff) || code > 0x10ffff;
  return !control && !breaks_or_turns_a_line && !not_a_character;
}

// The bytes of the printable UTF-8 character that starts the text, or 0 if none does.
size_t printable_length(std::string_view text) {
  constexpr std::array<uint32_t, 5> kLeastCode{0, 0, 0x80, 0x800, 0x10000};
  const auto first = static_cast<uint8_t>(text.front());
  if (first < 0x80) return is_printable(first) ? 1 : 0;
  const auto length = static_cast<size_t>(std::countl_one(first));
  if (length < 2 || length > 4 || length > text.size()) return 0;
  uint32_t code = first & (0x7fU >> length);
  for (const char byte : text.substr(1, length - 1)) {
    if (!continues_a_character(byte)) return 0;
    code = code << 6 | (static_cast<uint8_t>(byte) & 0x3fU);
  }
  return code >= kLeastCode[length] && is_printable(code) ? length : 0;
}

// Whether the letter at `at` could start emphasis, a link, a tag, a list, a mention, a formula or the like.
bool means_something_in_markdown(std::string_view text, size_t at) {
  const std::string_view before = text.substr(0, at);
  const char next = at + 1 < text.size() ? text[at + 1] : ' ';
  switch (text[at]) {
    case '_': return before.empty() || !is_alphanumeric(before.back()) || !is_alphanumeric(next);
    case ':': return next != ' ';
    case '-':
    case '+':
    case '=': return before.find_first_not_of(' ') == std::string_view::npos;
    case '.':
    case ')':
      return before.ends_with("www") || before.find_first_not_of(" 0123456789") == std::string_view::npos;
    default: return is_among(text[at], "\\`*[]{}<>|&~$#@!");
  }
}

}  // namespace

std::string printable(std::string_view text) {
  std::string clean;
  while (!text.empty()) {
    const size_t length = printable_length(text);
    if (length > 0) clean += text.substr(0, length);
    if (length == 0) clean += fmt::format("\\x{:02x}", static_cast<uint8_t>(text.front()));
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return clean;
}

std::string shell_word(std::string_view text) {
  const auto plain = [](char letter) { return is_alphanumeric(letter) || is_among(letter, "_-+=.,:/@%"); };
  if (!text.empty() && std::ranges::all_of(text, plain)) return std::string(text);
  // Only the $'...' form can hold a control character on one line.
  const bool escaped = printable(text) != text;
  std::string word = escaped ? "$'" : "'";
  for (const char letter : text) {
    if (escaped && is_among(letter, "'\\")) word += '\\';
    word += !escaped && letter == '\'' ? "'\\''" : std::string(1, letter);
  }
  return printable(word) + "'";
}

std::string xml_text(std::string_view text) {
  std::string escaped;
  for (const char letter : printable(text)) {
    switch (letter) {
      case '&': escaped += "&amp;"; break;
      case '<': escaped += "&lt;"; break;
      case '>': escaped += "&gt;"; break;
      case '"': escaped += "&quot;"; break;
      case '\'': escaped += "&#39;"; break;
      default: escaped += letter;
    }
  }
  return escaped;
}

std::string markdown_text(std::string_view text) {
  std::string clean = printable(text);
  clean.erase(0, clean.find_first_not_of(' '));  // an indent would start a code block
  std::string escaped;
  for (size_t at = 0; at < clean.size(); ++at) {
    if (means_something_in_markdown(clean, at)) escaped += '\\';
    escaped += clean[at];
  }
  return escaped;
}

std::string shortened(std::string_view text, size_t most) {
  std::string clean = printable(text);
  if (clean.size() <= most) return clean;
  while (most > 0 && continues_a_character(clean[most])) --most;
  return clean.substr(0, most) + "...";
}

std::string with_commas(int64_t count) {
  std::string digits = std::to_string(count);
  for (auto place = std::ssize(digits) - 3; place > (count < 0 ? 1 : 0); place -= 3)
    digits.insert(static_cast<size_t>(place), ",");
  return digits;
}

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", with_commas(count), noun, count == 1 ? "" : "s");
}

}  // namespace attncheck
