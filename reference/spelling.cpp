#include "reference/spelling.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

namespace attncheck {
namespace {

constexpr size_t kLongestQuote = 120;
constexpr size_t kMostListed = 16;

size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> costs(to.size() + 1);
  std::iota(costs.begin(), costs.end(), size_t{0});
  for (const char letter : from) {
    size_t diagonal = costs[0]++;
    for (size_t n = 1; n <= to.size(); ++n) {
      const size_t replaced = diagonal + (letter == to[n - 1] ? 0 : 1);
      diagonal = costs[n];
      costs[n] = std::min({replaced, costs[n] + 1, costs[n - 1] + 1});
    }
  }
  return costs.back();
}

}  // namespace

std::string in_quotes(std::string_view text) {
  std::string quoted = "\"";
  for (const char letter : text.substr(0, kLongestQuote)) {
    const auto code = static_cast<unsigned char>(letter);
    quoted += code < 0x20 || code == 0x7f ? fmt::format("\\x{:02x}", code) : std::string(1, letter);
  }
  return quoted + (text.size() > kLongestQuote ? "...\"" : "\"");
}

std::string unknown_name(std::string_view what, std::string_view name,
                         const std::vector<std::string_view>& known) {
  std::string message = fmt::format("unknown {} {}", what, in_quotes(name));
  if (known.empty()) return message;
  const auto distance = [&](std::string_view other) {
    return edit_distance(name.substr(0, kLongestQuote), other);
  };
  const std::string_view nearest = std::ranges::min(known, {}, distance);
  if (2 * distance(nearest) <= std::max(name.size(), nearest.size()))
    return fmt::format("{}; did you mean {}?", message, in_quotes(nearest));
  return known.size() > kMostListed ? message
                                    : fmt::format("{}; it may be {}", message, fmt::join(known, ", "));
}

}  // namespace attncheck
