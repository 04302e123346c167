#include "reports/text.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

namespace attncheck {

std::string printable(std::string_view text) {
  std::string clean;
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    clean += code < 0x20 || code == 0x7f ? fmt::format("\\x{:02x}", code) : std::string(1, letter);
  }
  return clean;
}

std::string shell_word(std::string_view text) {
  const auto plain = [](char letter) {
    return std::isalnum(static_cast<unsigned char>(letter)) != 0 ||
           std::string_view("_-+=.,:/@%").find(letter) != std::string_view::npos;
  };
  if (!text.empty() && std::ranges::all_of(text, plain)) return std::string(text);
  // Only the $'...' form can hold a control character on one line.
  const bool escaped = printable(text) != text;
  std::string word = escaped ? "$'" : "'";
  for (const char letter : text) {
    if (letter == '\'') {
      word += escaped ? "\\'" : "'\\''";
    } else {
      word += escaped && letter == '\\' ? "\\\\" : printable({&letter, 1});
    }
  }
  return word + "'";
}

std::string with_commas(int64_t count) {
  std::string digits = std::to_string(count);
  for (auto place = std::ssize(digits) - 3; place > (count < 0 ? 1 : 0); place -= 3)
    digits.insert(static_cast<size_t>(place), ",");
  return digits;
}

}  // namespace attncheck
