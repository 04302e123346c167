#include "fuzz/process/time_given.hpp"

#include <fmt/format.h>

#include <fstream>

#include "fuzz/machine/cores.hpp"

namespace attncheck {
namespace {

constexpr Seconds kBetweenSamples{0.05};
// After a longer gap we were not running ourselves, as in a paused container.
constexpr Seconds kLongestGap{0.5};
// A kernel may stop itself or wait for a disk forever, so a part of such time counts.
constexpr double kShareOfStoppedTime = 0.1;

bool is_stopped(pid_t process) {
  std::string line;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", process)), line);
  const size_t state = line.rfind(") ");
  return state != std::string::npos && line.find_first_of("TtD", state) == state + 2;
}

}  // namespace

void TimeGiven::sample(pid_t process) {
  std::error_code gone;
  for (std::filesystem::directory_iterator task(fmt::format("/proc/{}/task", process), gone), end;
       task != end; task.increment(gone)) {
    if (double running = 0, waiting = 0; std::ifstream(task->path() / "schedstat") >> running >> waiting) {
      const Times now{Seconds(1e-9 * running), Seconds(1e-9 * waiting)};
      threads_.try_emplace(std::stoi(task->path().filename()), now, now).first->second.second = now;
    }
    std::ifstream children(task->path() / "children");
    for (pid_t child = 0; children >> child;) sample(child);
  }
}

Seconds TimeGiven::so_far() {
  const Clock::time_point now = Clock::now();
  const Seconds gap = now - sampled_;
  if (gap < kBetweenSamples) return given_;
  sampled_ = now;
  sample(process_);
  if (gap > kLongestGap) {
    paused_ += gap - kLongestGap;
  } else if (is_stopped(process_)) {
    paused_ += (1 - kShareOfStoppedTime) * gap;
  }

  Seconds running{}, longest_wait{};
  for (const auto& [thread, times] : threads_) {
    running += times.second.running - times.first.running;
    longest_wait = std::max(longest_wait, times.second.waiting - times.first.waiting);
  }
  // Threads that spin keep each other waiting.
  static const int cores = usable_cores();
  return given_ = std::max<Seconds>(now - started_ - paused_ - longest_wait, running / cores);
}

}  // namespace attncheck
