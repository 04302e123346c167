#include "fuzz/runner/allocations.hpp"

#include "fuzz/case/operation.hpp"
#include "fuzz/machine/allocation_errors.hpp"
#include "fuzz/machine/memory.hpp"

namespace attncheck {
namespace {

// Libraries take a workspace of a fixed size, of up to a few gigabytes.
constexpr double kLargestFixedWorkspace = 16.0 * (1 << 30);
constexpr Index kLargestTile = 256;
// With less than this left, any kernel may fail.
constexpr double kLittleOnHost = 256e6, kLittleOnGpu = 1.5e9;

double pairs(const Case& c, Index padding) {
  return static_cast<double>(c.batch * c.heads) * static_cast<double>(c.q_len + padding) *
         static_cast<double>(operation_of(c.op).terms(c) + padding);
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
  verdict.explanation.emplace_back(asked ? "asks-too-much"_id : "memory-not-short"_id);
  return verdict;
}

}  // namespace attncheck
