// Sorts a run's failures into one finding for each cause.
#pragma once

#include "fuzz/campaign/investigator.hpp"

namespace attncheck {

// Whether a run would count the two as one finding. It goes by what a report holds of them.
bool same_cause(const Finding& a, const Finding& b);

class Triage {
 public:
  // Without an investigator, failures stay as they were seen. Without `grouped`, each is its own finding.
  Triage(Investigator* investigator, bool grouped, std::vector<Finding>& findings)
      : investigator_(investigator), grouped_(grouped), findings_(findings) {}

  // Returns whether the findings changed in more than a count. If the investigation is cut short by an
  // exception, the failure stays among the findings as it was seen.
  bool add(const Checked& failure);

 private:
  // A shrunk case that belongs to a finding.
  struct Witness {
    Case subject;
    Verdict verdict;
    size_t finding;
  };

  template <class Test>
  const Witness* witness_for(const Case& c, const Verdict& verdict, const Test& test) const;

  Investigator* investigator_;
  bool grouped_;
  std::vector<Finding>& findings_;
  std::vector<Witness> witnesses_;
};

}  // namespace attncheck
