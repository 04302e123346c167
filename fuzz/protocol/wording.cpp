#include "fuzz/protocol/wording.hpp"

#include <fmt/format.h>

namespace attncheck {

std::string cause_in(const std::vector<std::string>& explanation) {
  if (explanation.size() < 2 || explanation[1] == kUnknownCause) return {};
  std::string cause = explanation[1];
  // These bare examples tell no rule.
  if (cause.find("at q_len=") != std::string::npos) return {};
  if (cause.starts_with(kWhereItFails)) cause.erase(0, kWhereItFails.size());
  cause = cause.substr(0, cause.find(" If that is meant"));
  // An example or a detail stands in parentheses.
  if (const size_t aside = cause.find(" ("); aside != std::string::npos)
    cause.erase(aside, cause.find(')', aside) + 1 - aside);
  std::erase_if(cause, [](char letter) { return letter >= '0' && letter <= '9'; });
  return cause;
}

std::string listed(const std::vector<std::string>& items, const char* conjunction) {
  std::string text;
  for (size_t n = 0; n < items.size(); ++n) {
    if (n > 0) text += n + 1 == items.size() ? fmt::format(" {} ", conjunction) : ", ";
    text += items[n];
  }
  return text;
}

std::string as_ranges(const std::set<Index>& numbers) {
  constexpr size_t kMostParts = 6;
  std::vector<std::string> parts;
  for (auto next = numbers.begin(); next != numbers.end();) {
    if (parts.size() == kMostParts) {
      parts.push_back(fmt::format("{} more", std::distance(next, numbers.end())));
      break;
    }
    const Index first = *next++;
    Index last = first;
    // Two in a row read better as a list.
    if (numbers.contains(first + 2)) {
      while (next != numbers.end() && *next == last + 1) last = *next++;
    }
    parts.push_back(last == first ? std::to_string(first) : fmt::format("{} to {}", first, last));
  }
  return listed(parts);
}

std::string named_ranges(std::string_view noun, const std::set<Index>& numbers) {
  const char* ending = numbers.size() == 1 ? "" : noun.ends_with("ch") ? "es" : "s";
  return fmt::format("{}{} {}", noun, ending, as_ranges(numbers));
}

}  // namespace attncheck
