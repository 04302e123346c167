#include "fuzz/process/worker_count.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstdlib>
#include <sstream>

namespace attncheck {

int workers_that_fit(int jobs, const Declaration& declaration, const GpuRoom& room, double host_bytes) {
  // A context and a case; a framework adds its libraries and its allocator's cache.
  const double each_on_gpu = declaration.in_python ? 2e9 : 1e9;
  const double each_on_host = declaration.in_python ? 1e9 : 2e8;
  const auto processes = static_cast<double>(declaration.processes);
  double fitting = std::min<double>(jobs, host_bytes / each_on_host) / processes;
  if (room.exclusive) {
    fitting = std::min<double>(fitting, room.gpus);
  } else if (room.gpus > 0) {
    fitting = std::min(fitting, room.gpus * static_cast<double>(room.free_bytes) / each_on_gpu);
  }
  return std::max(1, static_cast<int>(fitting));
}

std::string visible_gpus(int worker, int gpus, const char* allowed) {
  std::vector<std::string> names(static_cast<size_t>(gpus));
  std::istringstream list(allowed != nullptr ? allowed : "");
  for (int n = 0; n < gpus; ++n) {
    if (!std::getline(list, names[n], ',')) names[n] = std::to_string(n);
  }
  std::ranges::rotate(names, names.begin() + worker % gpus);
  return fmt::format("{}", fmt::join(names, ","));
}

std::vector<WorkerOptions> spread_over_gpus(const WorkerOptions& options, int workers, int gpus) {
  std::vector each(static_cast<size_t>(workers), options);
  for (int n = 0; n < workers && gpus > 1; ++n) {
    each[n].gpu = n % gpus;
    each[n].setup.visible_gpus = visible_gpus(n, gpus, std::getenv("CUDA_VISIBLE_DEVICES"));
  }
  return each;
}

}  // namespace attncheck
