// Lets large cases run side by side as far as they fit.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>

namespace attncheck {

class MemoryShares {
 public:
  // Waits until `bytes` and the shares that others hold are within `room`, or until nobody holds one. The
  // share lasts as long as the result. Those who wait are served in turn, so the largest is not starved.
  std::shared_ptr<void> take(double bytes, double room) {
    const std::lock_guard first_in_line(queue_);
    std::unique_lock lock(mutex_);
    returned_.wait(lock, [&] { return holders_ == 0 || held_ + bytes <= room; });
    held_ += bytes;
    ++holders_;
    return {this, [bytes](MemoryShares* shares) { shares->give_back(bytes); }};
  }

 private:
  void give_back(double bytes) {
    const std::lock_guard lock(mutex_);
    held_ -= bytes;
    --holders_;
    returned_.notify_one();
  }

  std::mutex queue_, mutex_;
  std::condition_variable returned_;
  double held_ = 0;
  int holders_ = 0;
};

}  // namespace attncheck
