// Turns a failure into a finding: confirms it in a fresh worker, shrinks it, and explains it.
#pragma once

#include "fuzz/case/scope.hpp"
#include "fuzz/findings/finding.hpp"
#include "fuzz/process/pool.hpp"

namespace attncheck {

// The failure as it was seen, for when there is no time to look into it.
Finding unexamined(const Checked& failure);

struct InvestigatorOptions {
  Seconds timeout{30};
  int threads = 1;
  std::span<const KnownEntry> known{};  // shrinking keeps out of the failures that these cover
  std::optional<Clock::time_point> deadline{};
  std::filesystem::path scripts{};  // a folder for the scripts of a Python kernel's findings
};

class Investigator {
 public:
  using CaseTest = std::function<bool(const Case&)>;

  Investigator(Worker& worker, const Scope& scope, InvestigatorOptions options)
      : worker_(worker), scope_(scope), options_(std::move(options)) {}

  // The smallest case that fails in the same way, with the calls that it needs before it. Shrinking keeps
  // out of the cases that `avoid` names.
  Finding reduce(const Checked& failure, CaseTest avoid = {});

  // Fills in the diagnosis.
  void explain(Finding& finding);

  // Both of those, for a failure on the tensors of a saved call.
  Finding examine_saved_call(const Checked& failure);

  // Whether the case fails in a fresh worker, with no call before it.
  bool fails_alone(const Case& c);

 private:
  void allow(Index effort);
  bool is_spent() const { return effort_ <= 0 || Clock::now() > give_up_at_; }
  Verdict trial(const CaseFile& file, const Verdict& like);
  bool fails(const CaseFile& file, const Verdict& like);
  bool fails_when_fresh(const CaseFile& file, Verdict& like);
  std::optional<CaseFile> reproduce(const Checked& failure, Verdict& like);
  void drop_needless_priming(CaseFile& file, Verdict& like);
  void shrink_with_earlier_call(CaseFile& file, const Verdict& like);
  CaseFile smallest(CaseFile file, const Verdict& like);
  Statement observed_rate(const CaseFile& file, const Verdict& like);
  Statements history_of(const Finding& finding);
  Probe probe_for(const Finding& finding);

  Worker& worker_;
  const Scope& scope_;
  InvestigatorOptions options_;
  CaseTest avoid_;
  bool fresh_trials_ = false;
  Index effort_ = 0;  // what is left for this failure
  Clock::time_point give_up_at_;
};

}  // namespace attncheck
