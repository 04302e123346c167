// Times kernels side by side, each only once its results have passed.
#pragma once

#include "fuzz/bench/suites.hpp"
#include "fuzz/worker/worker.hpp"

namespace attncheck {

// Of one pass, over the rounds, in seconds.
struct Timing {
  double median = 0;
  double spread = 0;  // from the first quartile to the third

  static Timing of(std::vector<double> rounds);
};

struct Contestant {
  std::string name;
  WorkerOptions worker;
};

struct BenchEntry {
  Verdict verdict;
  std::vector<Timing> passes;  // forward, then backward; none unless the verdict is a pass
};

struct BenchRow {
  BenchCase problem;
  std::vector<BenchEntry> entries;  // one for each contestant
};

// Whether `now` is slower than noise explains: by more than both spreads, and by more than 5%.
bool is_slowdown(const Timing& before, const Timing& now);

class Bench {
 public:
  // Throws Unavailable if a kernel does not load.
  Bench(const std::vector<Contestant>& contestants, int rounds, int threads,
        const std::function<bool()>& interrupted);

  std::string device_of(size_t contestant) const { return workers_[contestant]->device_name(); }

  // The kernels take turns within each round, so that a drifting clock affects them alike.
  BenchRow measure(const BenchCase& problem);

 private:
  std::vector<std::unique_ptr<Worker>> workers_;
  int rounds_, threads_;
};

}  // namespace attncheck
