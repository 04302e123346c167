#include "fuzz/run/allocations.hpp"

#include <charconv>
#include <cmath>

#include "fuzz/run/memory.hpp"

namespace attncheck {
namespace {

// Libraries take a workspace of a fixed size, of up to a few gigabytes.
constexpr double kLargestFixedWorkspace = 16.0 * (1 << 30);
constexpr Index kLargestTile = 256;
// With less than this left, any kernel may fail.
constexpr double kLittleOnHost = 256e6, kLittleOnGpu = 1.5e9;

double pairs(const Case& c, Index padding) {
  return static_cast<double>(c.batch * c.heads) * static_cast<double>(c.q_len + padding) *
         static_cast<double>((c.op == Op::kRope ? 1 : c.kv_len) + padding);
}

// Scores, weights and their gradients, in float64.
double score_bytes(const Case& c, Index padding) { return 4 * sizeof(double) * pairs(c, padding); }

bool has_room_for(const Case& c, const Device& device) {
  const GpuRoom room = device.room();
  if (room.gpus > 0 && static_cast<double>(room.free_bytes) < kLittleOnGpu + score_bytes(c, 0)) return false;
  return memory_available() >=
         std::max({memory_resident(), kLittleOnHost, room.gpus > 0 ? 0 : score_bytes(c, 0)});
}

}  // namespace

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

// The plainest kernel forms every product of a query's and a key's channels at once.
bool is_absurd(double bytes, const Case& c) {
  const double products =
      sizeof(double) * pairs(c, 0) * static_cast<double>(std::max(c.head_dim, c.v_head_dim));
  return bytes > kLargestFixedWorkspace + score_bytes(c, kLargestTile) + products;
}

Verdict unless_starved(Verdict verdict, const Case& c, const Device& device) {
  if (!verdict.failed() || verdict.failure != Failure::kError || !tells_of_no_memory(verdict.detail))
    return verdict;
  const std::optional<double> asked = bytes_asked_for(verdict.detail);
  if (asked ? !is_absurd(*asked, c) : !has_room_for(c, device)) return unsupported(kNoMemory);
  verdict.explanation.emplace_back(asked ? "It asks for far more memory than this case could need."
                                         : "Memory was not short: there was enough left for this case.");
  return verdict;
}

}  // namespace attncheck
