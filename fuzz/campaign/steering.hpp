// Keeps a fuzzing run away from where the kernel is sure to fail, so that a common bug hides no rare one.
#pragma once

#include <mutex>
#include <vector>

#include "fuzz/findings/known.hpp"

namespace attncheck {

// A region is the cases that share two traits, such as causal=true and a negative scale. Once avoided, it
// stays so: a worker that asks early then skips nothing that would be run if it asked later.
class Steering {
 public:
  // Of the run's cases in order, which must be drawn apart from each other.
  void learn(const Case& c, const Verdict& verdict);
  void count_skipped();
  // Avoids each of those entries that has cost a process.
  void learn(const std::vector<KnownEntry>& known);

  // Every so many `turn`s it lets a case in, since another fault may lie within a region. One that `is_novel`
  // is likelier to show it, and is kept only from where failures cost a process. It may be called from any
  // thread.
  bool avoids(const Case& c, uint64_t turn, bool is_novel = false) const;

 private:
  struct Region {
    uint16_t seen = 0, failed = 0, costly = 0;
    uint16_t let_in_every = 1;
  };

  mutable std::mutex mutex_;
  std::vector<Region> regions_;  // none until the first failure
  std::vector<KnownEntry> costly_known_;
  double seen_ = 0, skipped_ = 0, failed_ = 0, costly_ = 0;
};

}  // namespace attncheck
