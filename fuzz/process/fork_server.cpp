#include "fuzz/process/fork_server.hpp"

#include <sys/prctl.h>

#include <map>

namespace attncheck {

std::shared_ptr<ForkServer> ForkServer::shared(const std::vector<std::string>& command) {
  static std::mutex mutex;
  static std::map<std::vector<std::string>, std::weak_ptr<ForkServer>> servers;
  // The fork server orphans each worker, which hands it to us to wait for.
  if (prctl(PR_SET_CHILD_SUBREAPER, 1) != 0) return nullptr;
  const std::lock_guard lock(mutex);
  std::shared_ptr<ForkServer> server = servers[command].lock();
  if (!server) servers[command] = server = std::make_shared<ForkServer>(command);
  return server;
}

std::optional<pid_t> ForkServer::fork_worker(int channel, int output,
                                             const std::function<bool()>& keep_waiting) {
  std::unique_lock lock(mutex_, std::defer_lock);
  while (!lock.try_lock_for(std::chrono::milliseconds(20))) {
    if (!keep_waiting()) return std::nullopt;
  }
  if (!usable_) return std::nullopt;
  usable_ = false;  // until the answer is read, or the next request would get it
  if (!server_.send_descriptors({channel, output})) return std::nullopt;
  for (;;) {
    if (const std::optional<std::string> id = server_.poll_line()) {
      usable_ = true;
      return std::stoi(*id);
    }
    if (server_.has_ended() || !keep_waiting()) break;
  }
  server_.end();
  return std::nullopt;
}

}  // namespace attncheck
