// Measures a kernel's conventions, and the least precision that it needs.
#pragma once

#include "fuzz/campaign/campaign.hpp"

namespace attncheck {

struct Measured {
  std::vector<std::string> conventions;  // as arguments of the decorator; only those that some case tells
  std::optional<Precision> precision;    // of attention
  RunResult gate;                        // under these
  bool is_whole_gate = true;

  std::string arguments() const;
};

// Ends with the plan's gate, or with as much of it as fits in a minute if the plan leaves the number of cases
// open. Throws as run_campaign does, or Cancelled.
Measured measure_kernel(Plan plan, const Observers& observers);

}  // namespace attncheck
