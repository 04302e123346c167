// Spends a fuzzing run's compiles on programs unlike those that it has had. A kernel that compiles gets only
// some hundreds, so a fault that needs two rare constants would else be met by luck.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <mutex>

#include "fuzz/case/declaration.hpp"

namespace attncheck {

// The first runs of cases and then every other one are the next that was drawn, which keeps the usual mix.
// The rest are each the least familiar of those that were drawn and have not had a turn. The choice depends
// only on the drawn cases.
class Novelty {
 public:
  // `first_of` gives the first case of a drawn run.
  Novelty(const Declaration& declaration, std::function<std::optional<Case>(uint64_t run)> first_of)
      : declaration_(declaration), first_of_(std::move(first_of)) {}

  // The drawn run that comes at this turn. It may be called from any thread.
  uint64_t run_at(uint64_t turn);
  // Whether that run is chosen for being unfamiliar.
  static bool chooses_at(uint64_t turn);

 private:
  struct Candidate {
    uint64_t run = 0;
    std::vector<uint32_t> pairs{};  // of its traits, as places in `seen_`
    double chance = 1;              // that it gets far enough to test them
  };

  Candidate draw();
  Candidate take_least_familiar();

  const Declaration& declaration_;
  std::function<std::optional<Case>(uint64_t run)> first_of_;
  std::mutex mutex_;
  std::vector<uint64_t> chosen_;
  uint64_t next_ = 0;
  std::deque<Candidate> waiting_;
  std::map<std::string, uint32_t> trait_numbers_;
  std::vector<double> seen_;  // how often each pair was, by the chance of each time
};

}  // namespace attncheck
