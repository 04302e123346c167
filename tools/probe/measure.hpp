// Measures a kernel's conventions, and the least precision that it needs.
#pragma once

#include "fuzz/campaign/campaign.hpp"

namespace attncheck {

struct Measured {
  std::vector<std::string> conventions;  // as arguments of the decorator; only those that some case tells
  std::optional<Precision> precision;    // of attention
  RunResult gate;                        // under these

  std::string arguments() const;
};

// Ends with the plan's gate, which may add a rounding. `on_measured` is told before that starts. Throws as
// run_campaign does, or Cancelled.
Measured measure_kernel(Plan plan, const Observers& observers,
                        const std::function<void(const Measured&)>& on_measured);

}  // namespace attncheck
