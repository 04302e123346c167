// Sorts a run's failures into one finding for each cause.
#pragma once

#include <set>

#include "fuzz/findings/background.hpp"

namespace attncheck {

struct Deadlines {
  Deadline usual;
  Deadline for_new;  // a failure that would otherwise be a finding of its own, and not shrunk
};

class Triage {
 public:
  // Without investigators, failures stay as they were seen. With one and cheap trials, they are taken
  // strictly in order, so the findings do not depend on timing. Without `grouped`, each is its own finding.
  Triage(const Declaration& declaration, std::vector<std::unique_ptr<BackgroundInvestigator>> investigators,
         bool grouped, Deadlines deadlines, std::vector<Finding>& findings)
      : declaration_(declaration),
        investigators_(std::move(investigators)),
        grouped_(grouped),
        deadlines_(deadlines),
        findings_(findings) {}

  void add(Checked failure) { waiting_.push_back(std::move(failure)); }
  size_t unsorted() const { return waiting_.size() + twins_.size() + busy(); }

  // Does what can be done within `patience`. Returns whether the findings changed in more than a count.
  bool advance(Seconds patience);

  // Leaves the unsorted failures as they were seen.
  void abandon();

 private:
  size_t busy() const;
  Deadline deadline_for(const Checked& failure) const;
  const Reproducer* reproducer_for(const Checked& failure) const;
  bool deserves_second_look(const Checked& failure, const Reproducer& reproducer) const;
  size_t investigations_like(const Checked& failure) const;
  bool may_investigate(const Checked& failure) const;
  void put_promising_first();
  BackgroundInvestigator* investigator_for(const Checked& failure) const;
  bool is_looked_into(uint64_t number) const;
  bool count_as_priming_call(const Checked& failure);
  // Returns false if it has to wait.
  bool sort(Checked& failure);
  std::optional<size_t> likeliest_finding(const Checked& failure) const;
  void add_unexamined(const Checked& failure);
  void release_twins();
  bool resume(BackgroundInvestigator& investigator, Checked seen, const Finding& half_shrunk);
  void conclude(BackgroundInvestigator& investigator, const Checked& seen,
                BackgroundInvestigator::Outcome outcome);

  const Declaration& declaration_;
  Claims claims_;
  std::vector<std::unique_ptr<BackgroundInvestigator>> investigators_;
  bool grouped_;
  Deadlines deadlines_;
  std::vector<Finding>& findings_;
  std::vector<Reproducer> reproducers_;
  std::vector<size_t> unexamined_;  // the findings that have no reproducer
  std::deque<Checked> waiting_;
  size_t put_off_ = 0;                      // of those, since an investigator last ended
  std::multimap<uint64_t, Checked> twins_;  // by the case whose investigation they wait for
  std::set<uint64_t> were_twins_;           // each waits only once
  std::map<uint64_t, Finding> resumed_;     // as they were when their shrinking was cut short
  std::vector<std::pair<Op, Verdict>> investigated_;
  std::multiset<size_t> second_looks_;  // by finding
  size_t fresh_checks_ = 0, brief_looks_ = 0, turns_ = 0;
  bool changed_ = false;
};

}  // namespace attncheck
