// A Python that has imported a kernel's framework, and forks its workers. Importing PyTorch takes seconds,
// and each crash and each fresh trial needs a new worker.
#pragma once

#include <mutex>

#include "fuzz/process/process.hpp"

namespace attncheck {

class ForkServer {
 public:
  explicit ForkServer(const std::vector<std::string>& command) : server_(command) {}

  // The one that this command's workers share; null where a forked worker could not become our child.
  static std::shared_ptr<ForkServer> shared(const std::vector<std::string>& command);

  // A child of ours in a process group of its own, or nothing if the fork server has ended. `keep_waiting` is
  // asked often, and may throw.
  std::optional<pid_t> fork_worker(int channel, int output, const std::function<bool()>& keep_waiting);

 private:
  std::timed_mutex mutex_;
  Process server_;
  bool usable_ = true;
};

}  // namespace attncheck
