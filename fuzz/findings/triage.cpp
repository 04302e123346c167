#include "fuzz/findings/triage.hpp"

#include "fuzz/case/unusual.hpp"
#include "fuzz/findings/deduplication.hpp"
#include "fuzz/findings/proposed_entries.hpp"

namespace attncheck {
namespace {

// After this many, only a failure whose symptom has had few is looked into, up to as many again.
constexpr size_t kMostInvestigations = 32, kFewInvestigations = 6;
constexpr size_t kMostFreshChecks = 64, kMostSecondLooks = 16, kMostBriefLooks = 512;

// If so, what is learnt of one will probably account for the other.
bool look_alike(const Checked& a, const Checked& b, const Declaration& declaration) {
  const Case &one = a.job.file.subject, &other = b.job.file.subject;
  if (!same_kind(a.verdict, b.verdict)) return false;
  if (declaration.compiles() && compile_key(declaration, one) == compile_key(declaration, other)) return true;
  return a.verdict.failure == b.verdict.failure &&
         (!a.verdict.has_wrong_results() ||
          (a.verdict.pass == b.verdict.pass && unusual_inputs(one) == unusual_inputs(other)));
}

bool tells_more(const Finding& one, const Finding& other) {
  const auto worth = [](const Finding& finding) {
    return std::tuple(!finding.unusual_input, finding.confirmed,
                      is_crash(finding.verdict) && finding.fully_shrunk && finding.verdict.cause);
  };
  // The worst findings have been shown, and must keep their places.
  return worth(one) > worth(other) && (one.confirmed || !other.confirmed) &&
         severity_of(one) <= severity_of(other);
}

// The second look began at the first one's result, which stands if it got nowhere.
BackgroundInvestigator::Outcome of_both_looks(const Finding& first, BackgroundInvestigator::Outcome second) {
  if (!second.shrunk || !second.shrunk->confirmed) return {first, std::nullopt};
  second.shrunk->original = first.original;
  second.shrunk->original_pictures = first.original_pictures;
  second.shrunk->spread = first.spread;
  return second;
}

}  // namespace

size_t Triage::busy() const {
  return static_cast<size_t>(std::ranges::count_if(
      investigators_, [](const auto& investigator) { return investigator->failure().has_value(); }));
}

// One that needs no earlier call is the surer, and then one that needs nothing that this case lacks.
const Reproducer* Triage::reproducer_for(const Checked& failure) const {
  const Case& c = failure.job.file.subject;
  const Reproducer* found = nullptr;
  for (const Reproducer& reproducer : reproducers_) {
    if (!accounts_for(reproducer.shrunk, c, failure.verdict)) continue;
    if (!reproducer.shrunk.needs_earlier_call() && entry_covering(c, reproducer.shrunk)) return &reproducer;
    if (found == nullptr || found->shrunk.needs_earlier_call()) found = &reproducer;
  }
  return found;
}

// It has a trigger of its own, which a known entry must name. A look at a crash would cost many processes.
bool Triage::deserves_second_look(const Checked& failure, const Reproducer& reproducer) const {
  return (failure.verdict.failure == Failure::kError || failure.verdict.has_wrong_results()) &&
         !reproducer.shrunk.needs_earlier_call() && second_looks_.size() < kMostSecondLooks &&
         second_looks_.count(reproducer.finding) < kFewInvestigations && may_investigate(failure) &&
         !entry_covering(failure.job.file.subject, reproducer.shrunk);
}

// Of the same operation, kind and pass.
size_t Triage::investigations_like(const Checked& failure) const {
  const Verdict& own = failure.verdict;
  return static_cast<size_t>(std::ranges::count_if(investigated_, [&](const auto& earlier) {
    const auto& [op, verdict] = earlier;
    return op == failure.job.file.subject.op && same_kind(verdict, own) && verdict.failure == own.failure &&
           verdict.pass == own.pass;
  }));
}

Deadline Triage::deadline_for(const Checked& failure) const {
  return grouped_ && !likeliest_finding(failure) ? deadlines_.for_new : deadlines_.usual;
}

bool Triage::may_investigate(const Checked& failure) const {
  const size_t allowed = (investigations_like(failure) < kFewInvestigations ? 2 : 1) * kMostInvestigations;
  return !investigators_.empty() && !deadline_for(failure).has_passed() &&
         (!grouped_ || investigated_.size() < allowed);
}

// There may be no time for them all. A plain case with a neglected symptom is the likeliest to show a new
// cause.
void Triage::put_promising_first() {
  std::multimap<std::pair<size_t, size_t>, Checked> ranked;
  for (Checked& failure : waiting_) {
    const std::pair rank(investigations_like(failure), intricacy(failure.job.file.subject));
    ranked.emplace(rank, std::move(failure));
  }
  waiting_.clear();
  for (auto& [rank, failure] : ranked) waiting_.push_back(std::move(failure));
}

BackgroundInvestigator* Triage::investigator_for(const Checked& failure) const {
  BackgroundInvestigator* idle = nullptr;
  for (const auto& investigator : investigators_) {
    if (!investigator->failure() && idle == nullptr) idle = investigator.get();
    if (grouped_ && investigator->failure() && look_alike(*investigator->failure(), failure, declaration_))
      return nullptr;
  }
  return idle;
}

bool Triage::is_looked_into(uint64_t number) const {
  return std::ranges::any_of(investigators_, [&](const auto& investigator) {
    return investigator->failure() && investigator->failure()->index == number;
  });
}

bool Triage::count_as_priming_call(const Checked& failure) {
  const std::optional<Case> suspect =
      priming_call_to_blame(failure.job.file.subject, failure.verdict, declaration_);
  if (!suspect) return false;
  const Case& earlier = *suspect;
  const auto known = std::ranges::find_if(reproducers_, [&](const Reproducer& reproducer) {
    return accounts_for(reproducer.shrunk, earlier, failure.verdict) &&
           entry_covering(earlier, reproducer.shrunk);
  });
  if (known == reproducers_.end()) return false;
  findings_[known->finding].count(earlier, failure.verdict, known->shrunk);
  return true;
}

bool Triage::sort(Checked& failure) {
  if (count_as_priming_call(failure)) return true;
  const Reproducer* const reproducer = reproducer_for(failure);
  // Kept state can spoil any case, so it would otherwise account for every other fault.
  const bool is_in_doubt = reproducer != nullptr && reproducer->shrunk.needs_earlier_call() &&
                           fresh_checks_ < kMostFreshChecks && may_investigate(failure);
  if (reproducer != nullptr && !is_in_doubt && !deserves_second_look(failure, *reproducer)) {
    findings_[reproducer->finding].count(failure.job.file.subject, failure.verdict, reproducer->shrunk);
    return true;
  }
  if (!may_investigate(failure)) {
    if (busy() == 0) add_unexamined(failure);
    return busy() == 0;
  }
  BackgroundInvestigator* const investigator = investigator_for(failure);
  if (investigator == nullptr) return false;
  for (const uint64_t owner : claims_.owners_of(failure.job.file.subject, failure.verdict)) {
    if (is_looked_into(owner)) return false;
  }
  if (is_in_doubt) {
    ++fresh_checks_;
  } else if (reproducer != nullptr) {
    second_looks_.insert(reproducer->finding);
  } else {
    investigated_.emplace_back(failure.job.file.subject.op, failure.verdict);
  }
  const bool may_wait = grouped_ && investigators_.size() > 1 && !were_twins_.contains(failure.index);
  const Deadline deadline = deadline_for(failure);
  investigator->start(std::move(failure), reproducers_,
                      is_in_doubt ? std::optional(reproducer->finding) : std::nullopt,
                      may_wait ? &claims_ : nullptr, deadline);
  return true;
}

// A failure that lacks what each examined one needs has another cause, so it must not vanish among them.
std::optional<size_t> Triage::likeliest_finding(const Checked& failure) const {
  const Case& c = failure.job.file.subject;
  const auto is_alike = [&](const Finding& finding) {
    return finding.file.subject.op == c.op && same_kind(finding.verdict, failure.verdict) &&
           (finding.verdict.pass == failure.verdict.pass || !failure.verdict.has_wrong_results());
  };
  for (const Reproducer& reproducer : reproducers_) {
    const Finding& shrunk = reproducer.shrunk;
    if (is_alike(shrunk) && (!shrunk.confirmed || has_features_of(c, shrunk.file.subject)))
      return reproducer.finding;
  }
  for (const Reproducer& reproducer : reproducers_) {
    if (is_alike(reproducer.shrunk) && may_be_twin(c, reproducer.shrunk)) return reproducer.finding;
  }
  for (const size_t index : unexamined_) {
    if (is_alike(findings_[index])) return index;
  }
  return std::nullopt;
}

void Triage::add_unexamined(const Checked& failure) {
  if (const std::optional<size_t> index = grouped_ ? likeliest_finding(failure) : std::nullopt) {
    ++findings_[*index].failures;
    ++findings_[*index].unexamined;
    return;
  }
  unexamined_.push_back(findings_.size());
  Finding& finding = findings_.emplace_back(unexamined(failure));
  finding.turn = ++turns_;
  if (!investigated_.empty()) {
    finding.fully_shrunk = false;
    finding.diagnosis.emplace_back("unexamined"_id);
    finding.note_unusual_input();
  }
  changed_ = true;
}

void Triage::release_twins() {
  std::erase_if(twins_, [&](const auto& twin) {
    const bool must_wait = is_looked_into(twin.first);
    if (!must_wait) waiting_.push_back(twin.second);
    return !must_wait;
  });
}

// It goes on at once and from where it was, since in the queue it might never get another turn.
bool Triage::resume(BackgroundInvestigator& investigator, Checked seen, const Finding& half_shrunk) {
  // Until the usual deadline, an only investigator is needed for the other failures.
  const bool is_free = deadlines_.usual.has_passed() || investigators_.size() > 1;
  if (half_shrunk.fully_shrunk || !is_free || !deadlines_.usual.is_set() || deadlines_.for_new.has_passed() ||
      !resumed_.try_emplace(seen.index, half_shrunk).second)
    return false;
  seen.job.file = half_shrunk.file;
  seen.verdict = half_shrunk.verdict;
  investigator.start(std::move(seen), reproducers_, std::nullopt, nullptr, deadlines_.for_new);
  return true;
}

void Triage::conclude(BackgroundInvestigator& investigator, const Checked& seen,
                      BackgroundInvestigator::Outcome outcome) {
  if (const auto first = resumed_.find(seen.index); first != resumed_.end())
    outcome = of_both_looks(first->second, std::move(outcome));
  if (outcome.was_cut_off) return waiting_.push_back(seen);
  // The limit is there for the time, which a look that only found an old fault again has hardly taken.
  if (outcome.was_brief && has_costly_trials(declaration_) && ++brief_looks_ <= kMostBriefLooks) {
    const auto own = std::ranges::find_if(
        investigated_, [&](const auto& earlier) { return earlier.second.detail == seen.verdict.detail; });
    if (own != investigated_.end()) investigated_.erase(own);
  }
  if (outcome.twin) {
    twins_.emplace(*outcome.twin, seen);
    were_twins_.insert(seen.index);
    return;
  }
  if (!outcome.shrunk) {
    Finding& finding = findings_[outcome.finding.value_or(0)];
    finding.count(seen.job.file.subject, seen.verdict, finding);
    return;
  }
  Finding shrunk = *outcome.shrunk;
  const bool was_cut_short = !shrunk.fully_shrunk && deadlines_.usual.has_passed();
  // A look that the deadline cut short has not shown more than a bad address, which has its finding.
  for (const Reproducer& old : reproducers_) {
    if (!was_cut_short || old.shrunk.file.subject.op != shrunk.file.subject.op ||
        !same_kind(old.shrunk.verdict, shrunk.verdict) || !has_addresses_of(shrunk.file.subject, old.shrunk))
      continue;
    ++findings_[old.finding].failures;
    ++findings_[old.finding].unexamined;
    return;
  }
  const bool has_diagnosis = !outcome.finding;
  // A half-shrunk case has the features of many bugs, and would draw them into the finding that it has
  // joined.
  const auto owner = std::ranges::find_if(reproducers_, [&](const Reproducer& old) {
    return (old.shrunk.fully_shrunk || old.shrunk.file == findings_[old.finding].file) &&
           same_cause(old.shrunk, shrunk);
  });
  const size_t index =
      outcome.finding.value_or(owner != reproducers_.end() ? owner->finding : findings_.size());
  if (index == findings_.size()) {
    if (resume(investigator, seen, shrunk)) return;
    findings_.emplace_back(std::move(shrunk)).turn = ++turns_;
    changed_ = true;
  } else {
    Finding& finding = findings_[index];
    if (has_diagnosis && tells_more(shrunk, finding)) {
      // The worst findings have been shown, so one that becomes such goes after them.
      shrunk.turn = severity_of(shrunk) < severity_of(finding) ? ++turns_ : finding.turn;
      std::swap(finding, shrunk);
      changed_ = true;
    }
    finding.count(shrunk);
  }
  if (grouped_) reproducers_.push_back({std::move(*outcome.shrunk), index});
}

bool Triage::advance(Seconds patience) {
  for (const auto& investigator : investigators_) {
    if (!investigator->failure()) continue;
    const Checked seen = *investigator->failure();
    if (std::optional<BackgroundInvestigator::Outcome> outcome =
            investigator->take_outcome(std::exchange(patience, Seconds(0)))) {
      conclude(*investigator, seen, std::move(*outcome));
      release_twins();
      if (investigators_.size() > 1 || (grouped_ && has_costly_trials(declaration_))) put_promising_first();
      put_off_ = 0;
    }
  }
  while (put_off_ < waiting_.size() && (investigators_.size() > 1 || busy() == 0)) {
    if (sort(waiting_[put_off_])) {
      waiting_.erase(waiting_.begin() + static_cast<ptrdiff_t>(put_off_));
    } else {
      ++put_off_;
    }
  }
  return std::exchange(changed_, false);
}

void Triage::abandon() {
  for (const auto& investigator : investigators_) {
    if (investigator->failure()) waiting_.push_front(*investigator->failure());
  }
  investigators_.clear();
  release_twins();
  for (Checked& failure : waiting_) sort(failure);
  waiting_.clear();
}

}  // namespace attncheck
