#include "fuzz/process/last_output.hpp"

#include <algorithm>
#include <sstream>

namespace attncheck {
namespace {

constexpr size_t kQuotedBytes = 600;

// As Abseil (XLA), PyTorch, LLVM (Triton), the sanitizers and glibc print them.
bool is_stack_frame(std::string_view line) {
  if (line.find("0x") == std::string_view::npos) return false;
  return line.starts_with("@ ") || line.starts_with("frame #") || line.starts_with('#') ||
         (line.ends_with(']') && line.find("[0x") != std::string_view::npos);
}

std::string with_single_spaces(const std::string& line) {
  std::istringstream words(line);
  std::string result;
  for (std::string word; words >> word;) result += (result.empty() ? "" : " ") + word;
  return result;
}

std::string end_of(const std::string& text) {
  if (text.size() <= kQuotedBytes) return text;
  const auto starts_a_character = [](unsigned char byte) { return (byte & 0xC0) != 0x80; };
  return "..." +
         std::string(std::find_if(text.end() - kQuotedBytes, text.end(), starts_a_character), text.end());
}

}  // namespace

std::string last_output(std::string_view printed) {
  std::istringstream lines{std::string(printed)};
  std::string messages, frames;
  for (std::string line; std::getline(lines, line);) {
    line = with_single_spaces(line);
    if (line.empty()) continue;
    std::string& kind = is_stack_frame(line) ? frames : messages;
    kind += (kind.empty() ? "" : " ") + line;
  }
  return end_of(messages.empty() ? frames : messages);
}

}  // namespace attncheck
