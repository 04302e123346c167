// Looks into one failure after another in the background, with a worker of its own.
#pragma once

#include <future>

#include "fuzz/findings/investigator.hpp"

namespace attncheck {

// A shrunk failure that belongs to a finding, and tells which other failures do.
struct Reproducer {
  Finding shrunk;
  size_t finding = 0;
};

// The shrunk failures that a run's investigators have set about explaining.
class Claims {
 public:
  // The numbers of the cases whose claims account for this failure.
  std::vector<uint64_t> owners_of(const Case& c, const Verdict& verdict);
  // The first of those, its own aside. If there is none, the failure is claimed for case `number`.
  std::optional<uint64_t> claim(uint64_t number, const Case& shrunk, const Verdict& verdict);

 private:
  std::recursive_mutex mutex_;
  std::vector<std::pair<uint64_t, Finding>> claims_;
};

class BackgroundInvestigator {
 public:
  struct Outcome {
    std::optional<Finding> shrunk;   // none if the failure does not come without earlier calls
    std::optional<size_t> finding;   // if it was known before a diagnosis was made
    std::optional<uint64_t> twin{};  // in place of those: the case whose investigation it should wait for
    bool was_brief = false;
    bool was_cut_off = false;  // before anything was learnt
  };

  BackgroundInvestigator(const WorkerOptions& worker, const Scope& scope, InvestigatorOptions options,
                         size_t spares);
  ~BackgroundInvestigator();
  BackgroundInvestigator(const BackgroundInvestigator&) = delete;
  BackgroundInvestigator& operator=(const BackgroundInvestigator&) = delete;

  // The failure belongs to the finding `unless_alone`, if that is given, unless it needs no earlier call.
  // With `claims`, it may turn out to have a twin.
  void start(Checked failure, std::vector<Reproducer> known, std::optional<size_t> unless_alone,
             Claims* claims, Deadline deadline);
  // Of the last start, until its outcome has been taken.
  const std::optional<Checked>& failure() const { return failure_; }
  // Rethrows what the investigation threw.
  std::optional<Outcome> take_outcome(Seconds patience);

 private:
  Outcome look_into(const Checked& failure, const std::vector<Reproducer>& known, Claims* claims);

  std::atomic<bool> closing_ = false;
  std::atomic<Clock::time_point> cut_off_ = Clock::time_point::max();
  InvestigatorOptions options_;
  Worker worker_;
  bool writes_scripts_, has_costly_trials_;
  Investigator investigator_;
  size_t spares_;
  std::optional<Checked> failure_;
  std::future<Outcome> outcome_;  // last, so that its thread ends first
};

}  // namespace attncheck
