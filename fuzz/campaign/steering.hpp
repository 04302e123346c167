// Keeps a fuzzing run away from where the kernel is sure to fail, so that a common bug hides no rare one.
#pragma once

#include <mutex>
#include <vector>

#include "reference/case.hpp"

namespace attncheck {

// A region is the cases that share two traits, such as causal=true and a negative scale. Once avoided, it
// stays so: a worker that asks early then skips nothing that would be run if it asked later.
class Steering {
 public:
  // Of every case of the run, in order. One that was skipped counts as failing, but teaches nothing.
  void learn(const Case& c, bool failed);
  void count_skipped();

  // It may be called from any thread.
  bool avoids(const Case& c) const;

 private:
  struct Region {
    uint16_t seen = 0, failed = 0;
    bool avoided = false;
  };

  mutable std::mutex mutex_;
  std::vector<Region> regions_;  // none until the first failure
  double seen_ = 0, failed_ = 0;
};

}  // namespace attncheck
