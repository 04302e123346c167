// Turns a failure into a finding: confirms it in a fresh worker, shrinks it, and explains it.
#pragma once

#include "fuzz/campaign/pool.hpp"
#include "fuzz/campaign/result.hpp"
#include "fuzz/cases/scope.hpp"
#include "fuzz/diagnosis/trials.hpp"

namespace attncheck {

// Whether two failures may have one cause, going by their kind alone.
bool same_kind(const Verdict& a, const Verdict& b);

// The failure as it was seen, for when there is no time to look into it.
Finding unexamined(const Checked& failure);

class Investigator {
 public:
  // Shrinking keeps out of the failures that `known` covers.
  Investigator(Worker& worker, const Scope& scope, Seconds timeout, int threads,
               std::span<const KnownEntry> known = {})
      : worker_(worker), scope_(scope), timeout_(timeout), threads_(threads), known_(known) {}

  // The smallest case that fails in the same way, with the calls that it needs before it.
  Finding reduce(const Checked& failure);

  // Fills in the diagnosis.
  void explain(Finding& finding);

 private:
  Verdict trial(const CaseFile& file, const Verdict& like);
  bool fails(const CaseFile& file, const Verdict& like);
  bool fails_when_fresh(const CaseFile& file, Verdict& like);
  std::optional<CaseFile> reproduce(const Checked& failure, Verdict& like);
  void drop_needless_priming(CaseFile& file, Verdict& like);
  void shrink_with_earlier_call(CaseFile& file, const Verdict& like);
  CaseFile smallest(CaseFile file, const Verdict& like);
  std::string observed_rate(const CaseFile& file, const Verdict& like);
  std::vector<std::string> history_of(const Finding& finding);
  Probe probe_for(const Finding& finding);

  Worker& worker_;
  const Scope& scope_;
  Seconds timeout_;
  int threads_;
  std::span<const KnownEntry> known_;
  bool fresh_trials_ = false;
  Index effort_ = 0;  // what is left for this failure
};

}  // namespace attncheck
