// Trials that the pool's workers run for the investigators, ahead of their own cases. Those workers are warm
// and many, so compiles run side by side, and after a crash nobody waits for a new process.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <set>

#include "fuzz/process/worker.hpp"

namespace attncheck {

class SharedTrials {
 public:
  using Asker = const void*;

  explicit SharedTrials(const Declaration& declaration) : declaration_(declaration) {}

  // In place of what it asked for before: these cases, soonest first, as far as so many compiles serve them.
  void ask(Asker asker, std::span<const Case> cases, size_t compiles);
  // Of a case that was asked for. None if `gives_up` says so first, or no worker is left to run it.
  std::optional<Verdict> wait_for(const Case& c, const std::function<bool()>& gives_up);

  // Whether a trial that needed the same compile has made an illegal access.
  bool is_fatal(const Case& c);

  // Runs trials for as long as any waits.
  void serve(Worker& worker);
  // No worker will serve any more.
  void close();

 private:
  struct Wanted {
    Case subject;
    std::string name;
    std::pair<Asker, std::string> series;  // which one worker runs, since a compile may serve only that one
    size_t place = 0;                      // of that series, among its asker's
  };

  const Declaration& declaration_;
  std::mutex mutex_;
  std::condition_variable verdict_ready_;
  std::vector<Wanted> wanted_;
  std::set<std::pair<Asker, std::string>> running_;
  std::map<std::string, std::optional<Verdict>> verdicts_;  // empty while it runs
  std::set<std::string> fatal_;                             // compile keys
  bool closed_ = false;
};

}  // namespace attncheck
