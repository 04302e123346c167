#include "fuzz/machine/cores.hpp"

#include <sched.h>

#include <algorithm>
#include <cmath>
#include <fstream>

#include "fuzz/machine/control_groups.hpp"

namespace attncheck {

int usable_cores(const std::filesystem::path& root) {
  cpu_set_t allowed;
  double cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  for (const auto& [folder, unified] : control_groups("cpu", root)) {
    // Without a limit the quota is "max", or -1.
    double quota = 0, period = 0;
    if (unified) {
      std::ifstream(folder / "cpu.max") >> quota >> period;
    } else {
      std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
      std::ifstream(folder / "cpu.cfs_period_us") >> period;
    }
    if (quota > 0 && period > 0) cores = std::min(cores, std::ceil(quota / period));
  }
  return std::max(1, static_cast<int>(cores));
}

}  // namespace attncheck
