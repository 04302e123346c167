// Results that hold another element's on top of their own.
#include "fuzz/probe/evidence.hpp"
#include "fuzz/probe/quantities.hpp"

namespace attncheck {
namespace {

// Each element's reading, if it has one.
std::vector<const Reading*> by_offset(const Quantity& piece) {
  std::vector<const Reading*> readings(piece.right.values().size());
  for (const Reading& reading : piece.readings) readings[piece.extent.offset_of(reading.of.at)] = &reading;
  return readings;
}

// How many wrong readings the other element accounts for. Nothing if one refutes it.
std::optional<Index> count_carried(const Quantity& piece, std::span<const Reading* const> readings,
                                   const Misindexing& misindexing, bool builds_up) {
  const auto right = piece.right.values(), bounds = piece.bounds.values();
  Index count = 0;
  for (const auto& [of, used, room] : piece.readings) {
    const Index own = piece.extent.offset_of(of.at);
    if (std::abs(used - right[own]) <= 3 * room) continue;
    const Index other = misindexing.offset(piece.extent, of);
    if (other < 0 || other >= std::ssize(right) || other == own || readings[other] == nullptr)
      return std::nullopt;
    const double added = builds_up ? readings[other]->used : right[other];
    if (std::abs(used - right[own] - added) > room + bounds[other] + readings[other]->room)
      return std::nullopt;
    ++count;
  }
  return count;
}

}  // namespace

Statement carried_sums(std::string_view name, std::span<const Quantity> results) {
  if (results.empty()) return {};
  std::vector<std::vector<const Reading*>> readings(results.size());
  std::ranges::transform(results, readings.begin(), by_offset);
  for (const Misindexing& each : misindexings(largest_extent(results))) {
    for (const bool builds_up : {true, false}) {
      Index count = 0;
      const auto agrees = [&](const Quantity& piece) {
        const std::optional<Index> more =
            count_carried(piece, readings[&piece - results.data()], each, builds_up);
        count += more.value_or(0);
        return more.has_value();
      };
      if (std::ranges::all_of(results, agrees) && count >= 16 * kSeveralRows)
        return {"carries-sum"_id, name, each.how};
    }
  }
  return {};
}

}  // namespace attncheck
