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

class BackgroundInvestigator {
 public:
  struct Outcome {
    std::optional<Finding> shrunk;  // none if the failure does not come without earlier calls
    std::optional<size_t> finding;  // if it was known before a diagnosis was made
  };

  BackgroundInvestigator(const WorkerOptions& worker, const Scope& scope, InvestigatorOptions options,
                         size_t spares);
  ~BackgroundInvestigator();
  BackgroundInvestigator(const BackgroundInvestigator&) = delete;
  BackgroundInvestigator& operator=(const BackgroundInvestigator&) = delete;

  // The failure belongs to the finding `unless_alone`, if that is given, unless it needs no earlier call.
  void start(Checked failure, std::vector<Reproducer> known, std::optional<size_t> unless_alone);
  // Of the last start, until its outcome has been taken.
  const std::optional<Checked>& failure() const { return failure_; }
  // Rethrows what the investigation threw.
  std::optional<Outcome> take_outcome(Seconds patience);

 private:
  Outcome look_into(const Checked& failure, const std::vector<Reproducer>& known);

  std::atomic<bool> closing_ = false;
  Worker worker_;
  std::filesystem::path scripts_;  // empty if findings get none
  Investigator investigator_;
  size_t spares_;
  std::optional<Checked> failure_;
  std::future<Outcome> outcome_;  // last, so that its thread ends first
};

}  // namespace attncheck
