#include "fuzz/machine/allocation_errors.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <memory>

namespace attncheck {

bool tells_of_no_memory(std::string_view message) {
  constexpr std::array kSigns{"bad_alloc",   "ut of memory",          "annot allocate memory",
                              "MemoryError", "can't allocate memory", "ALLOC_FAILED"};
  return std::ranges::any_of(kSigns,
                             [&](const char* sign) { return message.find(sign) != std::string_view::npos; });
}

std::optional<double> bytes_asked_for(std::string_view message) {
  for (const std::string_view lead : {"to allocate ", "to allocate more than ", "allocating "}) {
    const size_t at = message.find(lead);
    if (at == std::string_view::npos) continue;
    const char* const end = std::to_address(message.end());
    double count = 0;
    const auto [rest, error] = std::from_chars(&message[at] + lead.size(), end, count);
    if (error != std::errc()) continue;
    const char* const unit = std::find_if(rest, end, [](char letter) { return letter != ' '; });
    const size_t power = unit == end ? std::string_view::npos : std::string_view("KMGTPE").find(*unit);
    return power == std::string_view::npos ? count : count * std::pow(1024, power + 1);
  }
  return std::nullopt;
}

}  // namespace attncheck
