// Lets a run's workers take turns on GPUs that hold only one of them at a time.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>

#include "fuzz/process/process.hpp"

namespace attncheck {

// Thrown out of a wait once the worker's `cancelled` says so.
struct Cancelled : std::exception {};

class GpuTurns {
 public:
  // It lasts as long as any copy.
  using Turn = std::shared_ptr<void>;
  // Where a worker keeps its process, which is on the GPU for as long as it runs.
  using Owner = std::unique_ptr<Process>;

  std::atomic<bool> needed = false;

  // Waits for those who asked earlier, then ends the process that was left on that GPU, unless it is one's
  // own.
  Turn take(int gpu, Owner& owner, const std::function<bool()>& cancelled);
  // Ends its process. It needs no turn.
  void leave(int gpu, Owner& owner);
  // The same, before the owner is destroyed.
  void forget(int gpu, Owner& owner);

 private:
  struct Gpu {
    std::deque<Owner*> queue;  // the first has the turn
    Owner* last = nullptr;
  };

  std::mutex mutex_;
  std::condition_variable turn_ended_;
  std::map<int, Gpu> gpus_;
};

inline GpuTurns::Turn GpuTurns::take(int gpu, Owner& owner, const std::function<bool()>& cancelled) {
  Turn turn(&owner, [this, gpu](Owner* ended) {
    const std::lock_guard lock(mutex_);
    std::erase(gpus_[gpu].queue, ended);
    turn_ended_.notify_all();
  });
  std::unique_lock lock(mutex_);
  Gpu& wanted = gpus_[gpu];
  wanted.queue.push_back(&owner);
  while (!turn_ended_.wait_for(lock, Seconds(0.02), [&] { return wanted.queue.front() == &owner; })) {
    lock.unlock();
    if (cancelled()) throw Cancelled();
    lock.lock();
  }
  if (wanted.last != nullptr && wanted.last != &owner) wanted.last->reset();
  wanted.last = &owner;
  return turn;
}

inline void GpuTurns::leave(int gpu, Owner& owner) {
  std::unique_lock lock(mutex_);
  // Nobody waits for a process that shares its GPU to end.
  if (gpus_[gpu].last != &owner) lock.unlock();
  owner.reset();
}

inline void GpuTurns::forget(int gpu, Owner& owner) {
  leave(gpu, owner);
  const std::lock_guard lock(mutex_);
  if (gpus_[gpu].last == &owner) gpus_[gpu].last = nullptr;
}

}  // namespace attncheck
