#include "fuzz/campaign/triage.hpp"

#include "fuzz/campaign/likeness.hpp"
#include "fuzz/cases/unusual.hpp"

namespace attncheck {
namespace {

// After this many, only a failure of a new kind is looked into.
constexpr size_t kMostInvestigations = 32;
constexpr size_t kMostFreshChecks = 64;

// If so, what is learnt of one will probably account for the other.
bool look_alike(const Checked& a, const Checked& b) {
  return same_kind(a.verdict, b.verdict) && a.verdict.failure == b.verdict.failure &&
         (!a.verdict.has_wrong_results() ||
          (a.verdict.pass == b.verdict.pass &&
           unusual_inputs(a.job.file.subject) == unusual_inputs(b.job.file.subject)));
}

bool tells_more(const Finding& one, const Finding& other) {
  const auto worth = [](const Finding& finding) {
    return std::pair(finding.confirmed, finding.unusual_input.empty());
  };
  return worth(one) > worth(other);
}

}  // namespace

size_t Triage::busy() const {
  return static_cast<size_t>(
      std::ranges::count_if(inquiries_, [](const auto& inquiry) { return inquiry->failure().has_value(); }));
}

// One that needs no earlier call is the surer.
const Witness* Triage::witness_for(const Checked& failure) const {
  const Witness* found = nullptr;
  for (const Witness& witness : witnesses_) {
    if ((found == nullptr || found->needs_earlier_call()) &&
        witness.accounts_for(failure.job.file.subject, failure.verdict))
      found = &witness;
  }
  return found;
}

bool Triage::may_investigate(const Checked& failure) const {
  const bool of_a_new_kind = std::ranges::none_of(witnesses_, [&](const Witness& witness) {
    return witness.is_of_kind(failure.job.file.subject, failure.verdict);
  });
  return !inquiries_.empty() && !is_out_of_time() &&
         (!grouped_ || investigations_ < (of_a_new_kind ? 2 : 1) * kMostInvestigations);
}

Inquiry* Triage::inquiry_for(const Checked& failure) const {
  Inquiry* idle = nullptr;
  for (const auto& inquiry : inquiries_) {
    if (!inquiry->failure() && idle == nullptr) idle = inquiry.get();
    if (grouped_ && inquiry->failure() && look_alike(*inquiry->failure(), failure)) return nullptr;
  }
  return idle;
}

bool Triage::sort(Checked& failure) {
  const Witness* const witness = witness_for(failure);
  // Kept state can spoil any case, so it would otherwise account for every other fault.
  const bool is_in_doubt = witness != nullptr && witness->needs_earlier_call() &&
                           fresh_checks_ < kMostFreshChecks && may_investigate(failure);
  if (witness != nullptr && !is_in_doubt) {
    findings_[witness->finding].count(failure.job.file.subject, witness->shrunk);
    return true;
  }
  if (!may_investigate(failure)) {
    if (busy() == 0) add_unexamined(failure);
    return busy() == 0;
  }
  Inquiry* const inquiry = inquiry_for(failure);
  if (inquiry == nullptr) return false;
  ++(is_in_doubt ? fresh_checks_ : investigations_);
  inquiry->start(std::move(failure), witnesses_,
                 is_in_doubt ? std::optional(witness->finding) : std::nullopt);
  return true;
}

void Triage::add_unexamined(const Checked& failure) {
  const auto of_its_kind = std::ranges::find_if(findings_, [&](const Finding& finding) {
    return finding.file.subject.op == failure.job.file.subject.op &&
           same_kind(finding.verdict, failure.verdict) && finding.verdict.pass == failure.verdict.pass;
  });
  if (grouped_ && of_its_kind != findings_.end()) {
    of_its_kind->count(failure.job.file.subject, *of_its_kind);
  } else {
    findings_.push_back(unexamined(failure));
    changed_ = true;
  }
}

void Triage::conclude(const Case& seen, Inquiry::Outcome outcome) {
  if (!outcome.witness) {
    Finding& finding = findings_[outcome.finding.value_or(0)];
    finding.count(seen, finding);
    return;
  }
  Finding shrunk = outcome.witness->shrunk;
  const bool has_diagnosis = !outcome.finding;
  const auto owner = std::ranges::find_if(witnesses_, [&](const Witness& witness) {
    return witness.has_cause_of(*outcome.witness) ||
           (!witness.needs_earlier_call() && witness.accounts_for(shrunk.file.subject, shrunk.verdict));
  });
  const size_t index =
      outcome.finding.value_or(owner != witnesses_.end() ? owner->finding : findings_.size());
  if (index == findings_.size()) {
    findings_.push_back(std::move(shrunk));
    changed_ = true;
  } else {
    Finding& finding = findings_[index];
    if (has_diagnosis && tells_more(shrunk, finding)) {
      std::swap(finding, shrunk);
      changed_ = true;
    }
    finding.count(shrunk);
  }
  if (grouped_) witnesses_.emplace_back(std::move(*outcome.witness)).finding = index;
}

bool Triage::advance(Seconds patience) {
  for (const auto& inquiry : inquiries_) {
    if (!inquiry->failure()) continue;
    const Case seen = inquiry->failure()->job.file.subject;
    if (std::optional<Inquiry::Outcome> outcome =
            inquiry->take_outcome(std::exchange(patience, Seconds(0)))) {
      conclude(seen, std::move(*outcome));
      put_off_ = 0;
    }
  }
  while (put_off_ < waiting_.size() && (inquiries_.size() > 1 || busy() == 0)) {
    if (sort(waiting_[put_off_])) {
      waiting_.erase(waiting_.begin() + static_cast<ptrdiff_t>(put_off_));
    } else {
      ++put_off_;
    }
  }
  return std::exchange(changed_, false);
}

void Triage::abandon() {
  for (const auto& inquiry : inquiries_) {
    if (inquiry->failure()) waiting_.push_front(*inquiry->failure());
  }
  inquiries_.clear();
  for (Checked& failure : waiting_) sort(failure);
  waiting_.clear();
}

}  // namespace attncheck
