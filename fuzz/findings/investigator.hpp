// Turns a failure into a finding: confirms it in a fresh worker, shrinks it, and explains it.
#pragma once

#include "fuzz/case/scope.hpp"
#include "fuzz/findings/finding.hpp"
#include "fuzz/findings/shared_trials.hpp"
#include "fuzz/process/pool.hpp"

namespace attncheck {

// The failure as it was seen, for when there is no time to look into it.
Finding unexamined(const Checked& failure);

// Whether a compile or a fresh process takes the kernel seconds.
inline bool has_costly_trials(const Declaration& declaration) {
  return declaration.compiles() || (declaration.in_python && declaration.on_gpu);
}

struct Deadline {
  Clock::time_point shrinking = Clock::time_point::max();
  Clock::time_point cut_off = Clock::time_point::max();  // of confirming and explaining what is then shrunk

  bool is_set() const { return shrinking != Clock::time_point::max(); }
  bool has_passed() const { return Clock::now() > shrinking; }
};

struct InvestigatorOptions {
  Seconds timeout{30};
  int threads = 1;
  std::span<const KnownEntry> known{};  // shrinking keeps out of the failures that these cover
  std::filesystem::path scripts{};      // a folder for the scripts of a Python kernel's findings
  SharedTrials* shared = nullptr;       // for the costly trials
  // Is told of each new fault before it is explained, on the investigator's thread.
  std::function<void(const Finding&)> on_shrunk = [](const Finding&) {};
};

class Investigator {
 public:
  using CaseTest = std::function<bool(const Case&)>;
  using FailureTest = std::function<bool(const Case&, const Verdict&)>;

  Investigator(Worker& worker, const Scope& scope, InvestigatorOptions options)
      : worker_(worker), scope_(scope), options_(std::move(options)) {}

  // For all that is asked of it from now on.
  void end_by(Deadline deadline) { deadline_ = deadline; }
  Deadline deadline() const { return deadline_; }

  // The smallest case that fails in the same way, with the calls that it needs before it. Shrinking keeps
  // out of the cases that `avoid` names. Where trials are costly, one that `is_old` is not confirmed.
  Finding reduce(const Checked& failure, CaseTest avoid = {}, const FailureTest& is_old = {});

  // Fills in the diagnosis.
  void explain(Finding& finding);

  // Both of those, for a failure on the tensors of a saved call.
  Finding examine_saved_call(const Checked& failure);

  // Whether the case fails in a fresh worker, with no call before it.
  bool fails_alone(const Case& c);

 private:
  void allow(Index effort);
  bool is_spent() const { return effort_ <= 0 || Clock::now() > give_up_at_; }
  void look_ahead(const Case& compiled, std::vector<Case> upcoming);
  std::optional<Verdict> shared_trial(const Case& c, const Verdict& like);
  Verdict trial(const CaseFile& file, const Verdict& like);
  bool fails(const CaseFile& file, const Verdict& like);
  bool fails_when_fresh(const CaseFile& file, Verdict& like);
  std::optional<CaseFile> reproduce(const Checked& failure, Verdict& like);
  void drop_needless_priming(CaseFile& file, Verdict& like);
  void shrink_with_earlier_call(CaseFile& file, const Verdict& like);
  std::optional<Case> failing_guess(const Case& c, const Verdict& like);
  void shrink_part(CaseFile& file, Case& part, const Verdict& like);
  bool reduce_in_warm_workers(Finding& finding, const FailureTest& is_old);
  CaseFile smallest(CaseFile file, const Verdict& like);
  Statement observed_rate(const CaseFile& file, const Verdict& like);
  // A simpler case on which the kernel returns, with wrong results.
  std::optional<Case> with_wrong_results(const Case& crashing);
  Statement cause_beside_crash(const Case& crashing);
  Statements history_of(const Finding& finding);
  bool may_probe(const Case& c) const;
  void look_ahead_to_conditions(const Case& failing);
  Probe probe_for(const Finding& finding);

  Worker& worker_;
  const Scope& scope_;
  InvestigatorOptions options_;
  Deadline deadline_;
  CaseTest avoid_;
  bool fresh_trials_ = false;
  bool shares_trials_ = false;  // only while earlier calls are taken not to matter
  std::string compiled_;        // the key of the trials that the own worker runs
  std::vector<Case> upcoming_;  // the trials that will probably come next
  Verdict last_failure_;
  Index effort_ = 0;  // what is left for this failure
  Clock::time_point give_up_at_;
};

}  // namespace attncheck
