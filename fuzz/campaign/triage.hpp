// Sorts a run's failures into one finding for each cause.
#pragma once

#include "fuzz/campaign/investigator.hpp"

namespace attncheck {

class Triage {
 public:
  // Without an investigator, failures stay as they were seen. Without `grouped`, each is its own finding.
  Triage(Investigator* investigator, bool grouped, std::vector<Finding>& findings)
      : investigator_(investigator), grouped_(grouped), findings_(findings) {}

  // Returns whether the findings changed in more than a count. If the investigation is cut short by an
  // exception, the failure stays among the findings as it was seen.
  bool add(const Checked& failure);

  // Counts it under a finding of its kind, or else adds it as it was seen.
  bool add_unexamined(const Checked& failure);

 private:
  // A shrunk failure that belongs to a finding.
  struct Witness {
    Finding shrunk;
    SizeTests tests;
    size_t finding;

    bool is_of_kind(const Case& c, const Verdict& verdict) const;
    bool passes_tests(const Case& c) const;
    bool needs_earlier_call() const { return shrunk.file.subject.primed || !shrunk.file.after.empty(); }
    bool accounts_for(const Case& c, const Verdict& verdict) const;
    bool has_cause_of(const Finding& other) const;
  };

  bool count_under_witness(const Checked& failure);
  bool investigate(const Checked& failure);
  void complete(Finding& finding);

  Investigator* investigator_;
  bool grouped_;
  std::vector<Finding>& findings_;
  std::vector<Witness> witnesses_;
  size_t investigations_ = 0;
  Index fresh_checks_ = 0;
};

}  // namespace attncheck
