// Times kernels side by side, each only once its results have passed.
#pragma once

#include "fuzz/process/worker.hpp"
#include "tools/bench/result.hpp"

namespace attncheck {

struct Contestant {
  size_t kernel = 0;
  std::optional<Index> config{};  // none: the case's own
};

class Bench {
 public:
  // One worker for each kernel. Throws Unavailable if a kernel does not load.
  Bench(const std::vector<WorkerOptions>& kernels, int rounds, int threads,
        const std::function<bool()>& interrupted);

  const Worker& worker_of(size_t kernel) const { return *workers_[kernel]; }

  // They start again when needed. A GPU may admit only one process at a time.
  void stop_workers();

  // The contestants take turns within each round, so that a drifting clock affects them alike.
  BenchRow measure(const BenchCase& problem, const std::vector<Contestant>& contestants);

 private:
  BenchEntry judge(const Case& wanted, const Contestant& contestant);

  std::vector<std::unique_ptr<Worker>> workers_;
  int rounds_, threads_;
};

// The case as this kernel is given it: in its conventions, and without a backward pass if it has none.
Case case_for(const Declaration& declaration, const Case& c);

}  // namespace attncheck
