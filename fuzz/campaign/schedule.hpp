// Which generated cases a run takes: its share of the planned ones, and then their replacements.
#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "fuzz/campaign/share.hpp"

namespace attncheck {

// A replacement's number follows from the number that it replaces. So shards never take the same case, and
// where runs have length 1 they take together just what the whole campaign would. In longer runs,
// replacements fill one run after another, since each run costs a compile.
class Schedule {
 public:
  // `cases` is the plan of all shards. Without one the share is endless, and needs no replacements.
  Schedule(Share share, std::optional<uint64_t> cases);

  // The campaign's number for the case at this place. It may be called from any thread.
  uint64_t case_number(uint64_t place) const;

  // Adds a place at the end, for a case in place of this one. Places must come in rising order.
  void replace(uint64_t place);

 private:
  Share share_;
  uint64_t places_ = UINT64_MAX;
  uint64_t planned_runs_ = UINT64_MAX;
  uint64_t stride_ = 0;  // from a run to its replacement
  mutable std::mutex mutex_;
  std::vector<uint64_t> added_runs_;  // the number of each one's first case
};

}  // namespace attncheck
