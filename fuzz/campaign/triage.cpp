#include "fuzz/campaign/triage.hpp"

#include <fmt/format.h>

#include "fuzz/campaign/likeness.hpp"
#include "fuzz/cases/unusual.hpp"
#include "fuzz/diagnosis/wording.hpp"

namespace attncheck {
namespace {

// After this many, only a failure of a new kind is looked into.
constexpr size_t kMostInvestigations = 32;
constexpr Index kMostFreshChecks = 64;

std::string unusual_sentence(const Finding& finding) {
  const std::vector<std::string_view> kinds = unusual_inputs(finding.file.subject);
  if (kinds.empty()) return {};
  return fmt::format("{} unusual input: {}.", finding.fully_shrunk ? "It takes" : "It has",
                     listed({kinds.begin(), kinds.end()}));
}

}  // namespace

bool Triage::Witness::is_of_kind(const Case& c, const Verdict& verdict) const {
  return shrunk.file.subject.op == c.op && same_kind(shrunk.verdict, verdict);
}

bool Triage::Witness::passes_tests(const Case& c) const {
  return std::ranges::all_of(tests, [&](const auto& test) { return test(c); });
}

bool Triage::Witness::accounts_for(const Case& c, const Verdict& verdict) const {
  if (!is_of_kind(c, verdict)) return false;
  // An error names its own place.
  if (verdict.failure == Failure::kError && !verdict.cause.empty()) return true;
  if (!contains(c, shrunk.file.subject)) return false;
  if (shrunk.faint || is_faint(verdict)) return true;
  // A crash says little of its cause, and each look at one costs a process.
  return passes_tests(c) && (!verdict.has_wrong_results() ||
                             (has_options_of(c, shrunk.file.subject) && verdict.pass == shrunk.verdict.pass));
}

bool Triage::Witness::has_cause_of(const Finding& other) const {
  if (!same_cause(shrunk, other)) return false;
  if (name_one_cause(shrunk, other) || shrunk.faint || other.faint) return true;
  const bool other_stands_alone = !other.file.subject.primed && other.file.after.empty();
  return passes_tests(other.file.subject) && needs_earlier_call() != other_stands_alone;
}

bool Triage::count_under_witness(const Checked& failure) {
  const Case& seen = failure.job.file.subject;
  std::optional<bool> fails_alone;
  for (const Witness& witness : witnesses_) {
    if (!witness.accounts_for(seen, failure.verdict)) continue;
    // Kept state can spoil any case, so it would otherwise account for every other fault.
    if (witness.needs_earlier_call() && !fails_alone)
      fails_alone = !investigator_->is_out_of_time() && ++fresh_checks_ <= kMostFreshChecks &&
                    investigator_->fails_alone(seen);
    if (witness.needs_earlier_call() && fails_alone == true) continue;
    ++findings_[witness.finding].failures;
    return true;
  }
  return false;
}

bool Triage::add_unexamined(const Checked& failure) {
  const auto of_its_kind = std::ranges::find_if(findings_, [&](const Finding& finding) {
    return finding.file.subject.op == failure.job.file.subject.op &&
           same_kind(finding.verdict, failure.verdict);
  });
  if (grouped_ && of_its_kind != findings_.end()) {
    ++of_its_kind->failures;
    return false;
  }
  findings_.push_back(unexamined(failure));
  return true;
}

void Triage::complete(Finding& finding) {
  finding.unusual_input = unusual_sentence(finding);
  investigator_->write_script(finding);
}

bool Triage::investigate(const Checked& failure) {
  // Shrinking must not slip into a failure that is already known.
  const auto is_known = [&](const Case& c) {
    return std::ranges::any_of(witnesses_, [&](const Witness& witness) {
      return !witness.tests.empty() && !witness.needs_earlier_call() &&
             witness.accounts_for(c, failure.verdict);
    });
  };
  findings_.push_back(unexamined(failure));
  Finding reduced = investigator_->reduce(failure, is_known);
  findings_.back() = reduced;
  findings_.back().diagnosis.push_back(reduced.verdict.detail);
  auto owner = std::ranges::find_if(witnesses_, [&](const Witness& witness) {
    return !witness.needs_earlier_call() && witness.accounts_for(reduced.file.subject, reduced.verdict);
  });
  SizeTests tests = owner != witnesses_.end() ? owner->tests : investigator_->explain(reduced);
  const bool explained = owner == witnesses_.end();
  if (explained)
    owner = std::ranges::find_if(witnesses_,
                                 [&](const Witness& witness) { return witness.has_cause_of(reduced); });

  const bool is_new = owner == witnesses_.end();
  const size_t index = is_new ? findings_.size() - 1 : owner->finding;
  if (grouped_) witnesses_.push_back({reduced, std::move(tests), index});
  if (!is_new) {
    findings_.pop_back();
    reduced.failures = ++findings_[index].failures;
  }
  const bool is_plainer =
      explained && !findings_[index].unusual_input.empty() && unusual_inputs(reduced.file.subject).empty();
  if (is_new || is_plainer) complete(findings_[index] = std::move(reduced));
  return is_new || is_plainer;
}

bool Triage::add(const Checked& failure) {
  if (investigator_ == nullptr) return add_unexamined(failure);
  if (count_under_witness(failure)) return false;
  const bool of_a_new_kind = std::ranges::none_of(witnesses_, [&](const Witness& witness) {
    return witness.is_of_kind(failure.job.file.subject, failure.verdict);
  });
  const size_t allowed = of_a_new_kind ? 2 * kMostInvestigations : kMostInvestigations;
  if (investigator_->is_out_of_time() || (grouped_ && investigations_ >= allowed))
    return add_unexamined(failure);
  ++investigations_;
  return investigate(failure);
}

}  // namespace attncheck
