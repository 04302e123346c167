// A stopwatch for time-outs, which leaves out the time in which the machine kept a process from running.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <map>

namespace attncheck {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

class TimeGiven {
 public:
  explicit TimeGiven(pid_t process) : process_(process) {}

  // Ask often. Time that the process and its children sleep or compute counts. Time that they wait for a core
  // does not, whether other work or a quota is the cause.
  Seconds so_far();

 private:
  struct Times {
    Seconds running, waiting;
  };

  void sample(pid_t process);

  pid_t process_;
  Clock::time_point started_ = Clock::now(), sampled_ = started_;
  std::map<pid_t, std::pair<Times, Times>> threads_;  // as first and as last seen
  Seconds paused_{}, given_{};
};

}  // namespace attncheck
