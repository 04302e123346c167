// Spends a fuzzing run's compiles on programs unlike those that it has had. A kernel that compiles gets only
// some hundreds, so a fault that needs two rare constants would else be met by luck.
#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "fuzz/case/declaration.hpp"

namespace attncheck {

// The first runs of cases and then every other one are the next that was drawn, which keeps the usual mix.
// The rest are each the least familiar of the next few. The choice depends only on the drawn cases.
class Novelty {
 public:
  // `first_of` gives the first case of a drawn run.
  Novelty(const Declaration& declaration, std::function<std::optional<Case>(uint64_t run)> first_of)
      : declaration_(declaration), first_of_(std::move(first_of)) {}

  // The drawn run that comes at this turn. It may be called from any thread.
  uint64_t run_at(uint64_t turn);

 private:
  std::vector<std::string> pairs_of_traits(uint64_t run) const;

  const Declaration& declaration_;
  std::function<std::optional<Case>(uint64_t run)> first_of_;
  std::mutex mutex_;
  std::vector<uint64_t> chosen_;
  uint64_t next_ = 0;
  std::map<std::string, double> seen_;  // how often each pair was
};

}  // namespace attncheck
