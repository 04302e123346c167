// The campaign's handle on one worker. A crash or a hang costs that process, and becomes a verdict.
#pragma once

#include <atomic>
#include <deque>

#include "fuzz/process/gpu_turns.hpp"

namespace attncheck {

// What the workers of one run know together.
struct SharedByWorkers {
  GpuTurns turns;
  std::atomic<bool> hang_seen = false;
};

struct WorkerOptions {
  std::string executable;
  Setup setup;
  Seconds timeout{30};       // for one call of the kernel
  bool strict = false;       // a refusal by the kernel is a failure
  bool copy_source = false;  // into the scripts of a Python kernel's findings
  std::string redeclared{};  // for every request, before the request's own
  int gpu = 0;               // the one that setup.visible_gpus puts first
  std::shared_ptr<SharedByWorkers> shared = std::make_shared<SharedByWorkers>();
};

class ForkServer;

class Worker {
 public:
  Worker(WorkerOptions options, std::function<bool()> cancelled)
      : options_(std::move(options)), cancelled_(std::move(cancelled)) {}
  ~Worker() { options_.shared->turns.forget(options_.gpu, process_); }
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  // Starts the process unless it runs. Throws Unavailable or BadInput if the kernel does not load.
  void start();
  // The next case gets a fresh process.
  void stop();

  // On a GPU that takes one process, any other worker ends this one's when it needs the GPU. While the result
  // lives, they wait instead.
  [[nodiscard]] GpuTurns::Turn take_turn();

  // Keeps that many processes loading in the background, so that a fresh one is at hand sooner.
  void keep_spares(size_t count);

  const WorkerOptions& options() const { return options_; }
  bool is_cancelled() const { return cancelled_(); }

  // Once started.
  const Declaration& declaration() const { return declaration_; }
  const std::string& device_name() const { return device_name_; }
  const GpuRoom& room() const { return room_; }

  // Throws what start does, or LacksDevice.
  Verdict check(const Request& request, std::optional<Seconds> timeout = {});

  bool is_running() const { return process_ != nullptr; }

  // The calls before the last one, in its process, that most likely left it something: the latest, and those
  // of the most similar shape. Oldest first.
  std::vector<Case> suspects() const;

 private:
  struct Attempt {
    std::optional<Verdict> verdict;  // none if the process ended through no sign of the kernel's fault
    std::string ending{};
  };

  std::unique_ptr<Process> launch();
  Attempt attempt(const Request& request, Seconds timeout);
  Attempt ended(const std::string& pass, bool after_kernel);
  std::optional<Reply> poll_reply();

  WorkerOptions options_;
  std::function<bool()> cancelled_;
  std::shared_ptr<ForkServer> fork_server_;
  std::unique_ptr<Process> process_;
  std::deque<std::unique_ptr<Process>> spares_;
  std::weak_ptr<void> turn_;
  GpuRoom room_;
  Declaration declaration_;
  std::string device_name_;
  std::deque<Case> history_;  // of the last process
  bool has_raised_ = false;   // an error, in that process
};

}  // namespace attncheck
