// The campaign's handle on one worker. A crash or a hang costs that process, and becomes a verdict.
#pragma once

#include <atomic>
#include <deque>

#include "fuzz/worker/process.hpp"

namespace attncheck {

struct WorkerOptions {
  std::string executable;
  Setup setup;
  Seconds timeout{30};  // for one call of the kernel
};

class Nursery;

// Thrown out of a wait once the worker's `cancelled` says so.
struct Cancelled : std::exception {};

class Worker {
 public:
  Worker(WorkerOptions options, std::function<bool()> cancelled)
      : options_(std::move(options)), cancelled_(std::move(cancelled)) {}

  // Starts the process unless it runs. Throws Unavailable or BadInput if the kernel does not load.
  void start();
  // The next case gets a fresh process.
  void stop();

  // Keeps that many processes loading in the background, so that a fresh one is at hand sooner.
  void keep_spares(size_t count);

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
    bool after_kernel = false;
  };

  std::unique_ptr<Process> launch();
  Attempt attempt(const Request& request, Seconds timeout);
  Attempt ended(const std::string& pass, bool after_kernel);
  std::optional<Reply> poll_reply();

  WorkerOptions options_;
  std::function<bool()> cancelled_;
  std::shared_ptr<Nursery> nursery_;
  std::unique_ptr<Process> process_;
  std::deque<std::unique_ptr<Process>> spares_;
  GpuRoom room_;
  Declaration declaration_;
  std::string device_name_;
  std::deque<Case> history_;  // of the last process
};

}  // namespace attncheck
